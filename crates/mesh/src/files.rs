//! The bytes of files, as a process that runs agents stores and reads them.
//!
//! A task can commit nothing while the store is away, so these calls simply wait for it.

use std::{collections::HashMap, sync::Arc, time::Duration};

use backon::Retryable;
use bytes::Bytes;
use moka::{future::Cache, policy::EvictionPolicy};
use retinue_model::{
    ChangeOutcome, Code, Failure, File, FileId, FileOwner, RunContext, RunId, WorkspaceChange,
    WorkspaceFile, WorkspacePath, media_type_of, wire,
};
use retinue_proto::{api, mesh};

use crate::{Backoff, Store, call, sha256_hex, spawn_core};

/// From this size, all tasks of a process share one copy of a file.
const LARGE_BYTES: u32 = 256 << 10;
const CACHE_BYTES: u64 = 128 << 20;
/// Long enough for a model's step, and short, since a deleted file stays in memory for as long.
const CACHED_FOR: Duration = Duration::from_secs(60);
/// Smaller files travel together, in requests of about this size.
const BATCH_BYTES: u64 = 8 << 20;

/// A file with its bytes, which has yet to be stored.
#[derive(Clone, Debug)]
pub struct NewFile {
    /// What it is.
    pub file: File,
    /// Its bytes.
    pub data: Bytes,
}

/// The way to stored files.
#[derive(Clone)]
pub struct Files {
    store: Store,
    large: Cache<(FileOwner, FileId), Bytes>,
}

impl NewFile {
    /// Reads all of `data`, which takes a while if that is large. Its media type is what the bytes
    /// show.
    pub fn new(name: String, data: Bytes) -> Self {
        let file = File {
            id: FileId::new(format!("file_{}", sha256_hex(&data))),
            name,
            media_type: media_type_of(&data).to_owned(),
            size: data.len() as u32,
            path: None,
        };
        Self { file, data }
    }

    /// The same, on a thread that may block.
    pub async fn examine(name: String, data: Bytes) -> Result<Self, Failure> {
        if data.len() < LARGE_BYTES as usize {
            return Ok(Self::new(name, data));
        }
        let examined = tokio::task::spawn_blocking(|| Self::new(name, data)).await;
        examined.map_err(|error| Code::Internal.because(error.to_string()))
    }
}

impl From<NewFile> for api::File {
    fn from(new: NewFile) -> Self {
        Self {
            data: new.data,
            ..new.file.into()
        }
    }
}

impl Files {
    /// A process needs only one.
    pub fn new(store: Store) -> Self {
        let large = Cache::builder()
            .max_capacity(CACHE_BYTES)
            .weigher(|_, data: &Bytes| data.len() as u32)
            .eviction_policy(EvictionPolicy::lru())
            .time_to_idle(CACHED_FOR)
            .build();
        let cache = large.clone();
        spawn_core("the expiry of cached files", async move {
            loop {
                tokio::time::sleep(CACHED_FOR / 4).await;
                cache.run_pending_tasks().await;
            }
        });
        Self { store, large }
    }

    /// Stores files that the run is about to name.
    pub async fn store(&self, run: &RunContext, files: &[NewFile]) -> Result<(), Failure> {
        let holder = mesh::FileHolder {
            owner: Some(FileOwner::of(run).into()),
            run_id: run.id.to_string(),
            user: run.user_label().to_owned(),
        };
        for batch in batches(files, |new| new.file.size) {
            let request = mesh::HoldFilesRequest {
                holder: Some(holder.clone()),
                given: wire::all(batch.to_vec()),
                ids: Vec::new(),
            };
            patiently(|| async { call(self.store.client().hold_files(request.clone())).await })
                .await?;
        }
        Ok(())
    }

    /// The bytes of each of these files that is stored.
    pub async fn read(
        &self,
        run: &RunContext,
        files: &[File],
    ) -> Result<HashMap<FileId, Bytes>, Failure> {
        let owner = FileOwner::of(run);
        let mut contents = HashMap::new();
        let (large, small): (Vec<_>, Vec<_>) =
            files.iter().partition(|file| file.size >= LARGE_BYTES);
        for batch in batches(&small, |file| file.size) {
            contents.extend(self.fetch(&owner, batch).await?);
        }
        for file in large {
            let fetch = async {
                let fetched = self.fetch(&owner, &[file]).await?.remove(&file.id);
                fetched.ok_or_else(|| Code::FileNotFound.because("it is gone"))
            };
            let key = (owner.clone(), file.id.clone());
            match self.large.try_get_with(key, fetch).await {
                Ok(data) => {
                    contents.insert(file.id.clone(), data);
                }
                Err(failure) if failure.code == Code::FileNotFound => {}
                Err(failure) => return Err(Arc::unwrap_or_clone(failure)),
            }
        }
        Ok(contents)
    }

    async fn fetch(
        &self,
        owner: &FileOwner,
        files: &[&File],
    ) -> Result<HashMap<FileId, Bytes>, Failure> {
        let request = mesh::ReadFilesRequest {
            owner: Some(owner.clone().into()),
            ids: files.iter().map(|file| file.id.to_string()).collect(),
            ..Default::default()
        };
        let read =
            patiently(|| async { call(self.store.client().read_files(request.clone())).await });
        let by_id = |file: api::File| (FileId::new(file.id), file.data);
        Ok(read.await?.files.into_iter().map(by_id).collect())
    }

    /// The workspace's file at `path`, or those in that folder; all without one.
    pub async fn workspace(
        &self,
        run_id: &RunId,
        path: Option<&WorkspacePath>,
    ) -> Result<Vec<WorkspaceFile>, Failure> {
        let request = mesh::ReadWorkspaceRequest {
            run_id: run_id.to_string(),
            path: wire::or_empty(path.cloned()),
        };
        let read =
            patiently(|| async { call(self.store.client().read_workspace(request.clone())).await });
        Ok(wire::each(read.await?.files)?)
    }

    /// The files that it puts there must have been stored.
    pub async fn change_workspace(
        &self,
        change: WorkspaceChange,
    ) -> Result<ChangeOutcome, Failure> {
        let request = mesh::ChangeWorkspaceRequest::from(change);
        let changed = patiently(|| async {
            call(self.store.client().change_workspace(request.clone())).await
        });
        Ok(changed.await?.into())
    }
}

async fn patiently<T, F>(attempt: impl FnMut() -> F) -> Result<T, Failure>
where
    F: Future<Output = Result<T, Failure>>,
{
    attempt
        .retry(Backoff::POLLING)
        .when(Failure::is_transient)
        .await
}

/// Divides files into groups that can be held in memory, and sent, at once.
pub fn batches<T>(mut items: &[T], size: impl Fn(&T) -> u32) -> Vec<&[T]> {
    let mut batches = Vec::new();
    while !items.is_empty() {
        let mut bytes = 0;
        let fits = |item: &&T| {
            bytes += u64::from(size(item));
            bytes <= BATCH_BYTES
        };
        let count = items.iter().take_while(fits).count().max(1);
        batches.extend(items.split_off(..count));
    }
    batches
}
