//! Storing files, finding them for those who may read them, and deleting those that nothing keeps.

use std::{
    collections::{BTreeMap, HashSet},
    sync::Arc,
    time::Duration,
};

use retinue_ledger::Audience;
use retinue_model::{
    Code, Failure, File, FileId, FileKind, FileOwner, Run, RunId, Tenant, User, WorkspacePath,
    name_for, wire,
};
use retinue_proto::{api, mesh, page};

use crate::{
    Shared,
    db::{Holder, Paths},
    reading::Grounds,
};

const COLLECTION_PERIOD: Duration = Duration::from_secs(30);
/// What one principal may have uploaded that no run has used.
const MAX_UNUSED_UPLOADS: u32 = 10_000;
const MAX_UNUSED_BYTES: u64 = 1 << 30;
const LARGE_WRITE_BYTES: usize = 4 << 20;
/// Begins the page token of the files that follow those of a run's log.
const OF_WORKSPACE: &str = "/";

pub(crate) async fn keep_collecting(store: Arc<Shared>) {
    loop {
        // What fails is left for the next pass.
        store.db.end_expired_holds().await.ok();
        store.db.collect_files().await.ok();
        tokio::time::sleep(COLLECTION_PERIOD).await;
    }
}

impl TryFrom<mesh::FileHolder> for Holder {
    type Error = wire::Malformed;

    fn try_from(holder: mesh::FileHolder) -> Result<Self, wire::Malformed> {
        Ok(Self {
            owner: wire::required(holder.owner, "the files' owner")?,
            run_id: wire::non_empty(holder.run_id).map(RunId::new),
            user: wire::non_empty(holder.user).map(User::new),
        })
    }
}

impl Shared {
    /// Returns a file for each of `ids`.
    pub async fn hold_files(
        &self,
        holder: &Holder,
        given: Vec<api::File>,
        ids: Vec<FileId>,
    ) -> Result<Vec<File>, Failure> {
        let bytes: usize = given.iter().map(|file| file.data.len()).sum();
        let _turn = match bytes {
            0..LARGE_WRITE_BYTES => None,
            _ => Some(self.large_write.lock().await),
        };
        if holder.run_id.is_none() {
            self.check_room_for_uploads(&holder.owner, &given).await?;
        }
        let with_bytes = |file: api::File| {
            let data = file.data.clone();
            (FileId::new(file.id.as_str()), (File::from(file), data))
        };
        let given: BTreeMap<_, _> = given.into_iter().map(with_bytes).collect();
        let mut has_tried = false;
        loop {
            let mut found = Vec::new();
            for id in &ids {
                found.push(self.own_file(holder, id).await?);
            }
            let stored = self.db.stored_files(&holder.owner, given.keys()).await?;
            let stored: HashSet<_> = stored.into_iter().map(|file| file.id).collect();
            let mut new = Vec::new();
            let mut held = BTreeMap::from_iter(found.iter().map(|file| (&file.id, file.clone())));
            for (id, (file, data)) in &given {
                held.insert(id, file.clone());
                if !stored.contains(id) {
                    new.push((as_its_bytes_show(file), data.clone()));
                }
            }
            let held: Vec<_> = held.into_values().collect();
            match self.db.hold_files(holder, &new, &held).await {
                // One that was stored has just lost its last reference.
                Err(error) if error.is_refusal() && !has_tried => has_tried = true,
                outcome => return Ok(outcome.map(|()| found)?),
            }
        }
    }

    async fn check_room_for_uploads(
        &self,
        owner: &FileOwner,
        given: &[api::File],
    ) -> Result<(), Failure> {
        let mut unused = self.db.unused_uploads(owner).await?;
        for file in given {
            unused.add(file.size.into());
        }
        if unused.files <= MAX_UNUSED_UPLOADS && unused.bytes <= MAX_UNUSED_BYTES {
            return Ok(());
        }
        Err(Code::QuotaExceeded.because(format!(
            "uploads that no run has used may be {MAX_UNUSED_UPLOADS} files and {} GiB; use or \
             delete some, or wait a day for them to expire",
            MAX_UNUSED_BYTES >> 30
        )))
    }

    /// One of the owner's files. Its name is never one that it has for another user.
    async fn own_file(&self, holder: &Holder, id: &FileId) -> Result<File, Failure> {
        let upload_for = |user| Holder {
            owner: holder.owner.clone(),
            run_id: None,
            user,
        };
        for holder in [
            holder.clone(),
            upload_for(holder.user.clone()),
            upload_for(None),
        ] {
            if let Some(file) = self.db.held_file(&holder, id, Audience::Owner).await? {
                return Ok(file);
            }
        }
        let stored = self.db.stored_files(&holder.owner, [id]).await?.pop();
        let file = stored.ok_or_else(|| file_not_found(id))?;
        Ok(File {
            name: name_for(id, &file.media_type),
            ..file
        })
    }

    pub async fn release_files(&self, holder: &Holder, ids: &[FileId]) -> Result<(), Failure> {
        self.db.release_files(holder, ids).await?;
        Ok(self.db.collect_files().await?)
    }

    /// A file that the caller may download, and its owner.
    pub async fn locate_file(
        &self,
        caller: FileOwner,
        viewer: Option<mesh::Viewer>,
        wanted: api::DownloadFileRequest,
    ) -> Result<(File, FileOwner), Failure> {
        let id = FileId::new(wanted.id);
        let mut holder = Holder {
            owner: caller,
            run_id: wire::non_empty(wanted.run_id).map(RunId::new),
            user: None,
        };
        let Some(run_id) = &holder.run_id else {
            return Ok((self.own_file(&holder, &id).await?, holder.owner));
        };
        let run = self.run(run_id).await?;
        let audience = self
            .audience(&run, &holder.owner.tenant, viewer.as_ref())
            .await?;
        holder.owner = FileOwner::of(&run.context);
        let file = match (wanted.path.as_str(), audience) {
            ("", Audience::Owner) => Some(self.own_file(&holder, &id).await?),
            ("", Audience::Reviewers) => self.db.held_file(&holder, &id, audience).await?,
            (path, Audience::Owner) => {
                let only = Paths::only(&WorkspacePath::parse(path)?);
                self.workspace_of(&run, &[only])
                    .await?
                    .pop()
                    .map(|version| version.file())
            }
            (_, Audience::Reviewers) => None,
        };
        let not_found = || file_not_found(format_args!("{id}{} in run {run_id}", wanted.path));
        Ok((file.ok_or_else(not_found)?, holder.owner))
    }

    /// A page's token is the id of its last file, or for one of the workspace its path.
    pub async fn list_files(
        &self,
        tenant: &Tenant,
        viewer: Option<mesh::Viewer>,
        filter: api::ListFilesRequest,
    ) -> Result<api::ListFilesResponse, Failure> {
        let run = self.run(&RunId::new(filter.run_id)).await?;
        let audience = self.audience(&run, tenant, viewer.as_ref()).await?;
        let size = page::size(filter.page_size);
        let after_path = filter.page_token.strip_prefix(OF_WORKSPACE);
        let mut files = Vec::new();
        if after_path.is_none() {
            let owner = FileOwner::of(&run.context);
            let after = FileId::new(filter.page_token.as_str());
            files = self
                .db
                .files_of_run(&owner, run.id(), audience, &after, size + 1)
                .await?;
        }
        if files.len() <= size
            && audience == Audience::Owner
            && let Some(lead) = &run.conversation
        {
            let versions = self
                .db
                .workspace_page(lead, after_path.unwrap_or(""), size + 1)
                .await?;
            files.extend(versions.iter().map(|version| version.file()));
        }
        let mut files: Vec<api::File> = wire::all(files);
        let has_more = page::cut(&mut files, size);
        let token = |last: &api::File| match last.path.as_str() {
            "" => last.id.clone(),
            path => format!("{OF_WORKSPACE}{path}"),
        };
        Ok(api::ListFilesResponse {
            next_page_token: wire::or_empty(files.last().filter(|_| has_more).map(token)),
            files,
        })
    }

    async fn audience(
        &self,
        run: &Run,
        tenant: &Tenant,
        viewer: Option<&mesh::Viewer>,
    ) -> Result<Audience, Failure> {
        let grounds = self.authorize(run, tenant, viewer).await?;
        let owner = run.context.conversation_owner().as_str();
        let is_owner = viewer.is_none_or(|viewer| viewer.principal == owner);
        Ok(match grounds {
            Grounds::Full if is_owner => Audience::Owner,
            Grounds::Full | Grounds::Decided | Grounds::MayDecide => Audience::Reviewers,
        })
    }
}

/// The same bytes may come again as another kind of text.
fn as_its_bytes_show(file: &File) -> File {
    let media_type = match file.kind() {
        FileKind::Text => "text/plain",
        FileKind::Picture | FileKind::Pdf => &file.media_type,
        FileKind::Other => retinue_model::BINARY,
    };
    File {
        media_type: media_type.to_owned(),
        ..file.clone()
    }
}

fn file_not_found(which: impl std::fmt::Display) -> Failure {
    Code::FileNotFound.because(format!(
        "there is no file {which}; a file goes with the last run that has it, and an unused \
         upload after a day"
    ))
}
