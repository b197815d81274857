//! `FileService`.

use futures::{StreamExt, TryStreamExt, stream};
use retinue_config::Scope;
use retinue_mesh::{Store, call};
use retinue_proto::{
    Code, Failure,
    api::{file_service_server::FileService, *},
    mesh::{FileHolder, FileOwner, FindFilesRequest, LocateFileRequest, ReadFilesRequest},
};
use tonic::{Request, Status};

use super::{Answer, Streamed, attachments, checks, present, runs::READING};
use crate::{Gateway, identity::Identity};

/// What a download reads from the store at once, and so all that a slow client holds in memory.
const PART_BYTES: u32 = 4 << 20;
const PIECE_BYTES: usize = 1 << 20;
/// A page token holds a path.
const MAX_TOKEN_BYTES: usize = 1024;

#[tonic::async_trait]
impl FileService for Gateway {
    type DownloadFileStream = Streamed<DownloadFileResponse>;

    async fn upload_file(&self, request: Request<UploadFileRequest>) -> Answer<UploadFileResponse> {
        let identity = Identity::of(request.extensions(), &[Scope::Run])?;
        let UploadFileRequest { file, user } = request.into_inner();
        let holder = upload_for(&identity, user)?;
        let file = file.ok_or_else(|| checks::invalid("`file` is required"))?;
        let new = attachments::examine(file).await?;
        let file = Some(new.file.clone().into());
        self.hold_files(holder, vec![new.into()], Vec::new())
            .await?;
        Ok(UploadFileResponse { file }.into())
    }

    async fn delete_upload(
        &self,
        request: Request<DeleteUploadRequest>,
    ) -> Answer<DeleteUploadResponse> {
        let identity = Identity::of(request.extensions(), &[Scope::Run])?;
        let DeleteUploadRequest { id, user } = request.into_inner();
        let ids = vec![checks::id("id", id)?];
        self.release_files(upload_for(&identity, user)?, ids)
            .await?;
        Ok(DeleteUploadResponse {}.into())
    }

    async fn download_file(
        &self,
        request: Request<DownloadFileRequest>,
    ) -> Answer<Self::DownloadFileStream> {
        let identity = Identity::of(request.extensions(), READING)?;
        let wanted = request.into_inner();
        checks::optional_ids([("id", &wanted.id), ("run_id", &wanted.run_id)])?;
        if wanted.run_id.is_empty() {
            identity.require_any(&[Scope::Run])?;
        }
        let names_path = !wanted.path.is_empty();
        if wanted.id.is_empty() != names_path || (names_path && wanted.run_id.is_empty()) {
            return Err(
                checks::invalid("give a file's `id`, or its `path` with a `run_id`").into(),
            );
        }
        let locate = LocateFileRequest {
            caller: Some(own(&identity)),
            viewer: identity.reader().viewer,
            wanted: Some(wanted),
        };
        let located = call(self.0.store.client().locate_file(locate)).await?;
        let file = present(located.file)?;
        let head = DownloadFileResponse {
            file: Some(file.clone()),
            ..Default::default()
        };
        let store = self.0.store.clone();
        let read_part = move |offset| {
            let read = ReadFilesRequest {
                owner: located.owner.clone(),
                ids: vec![file.id.clone()],
                offset,
                length: Some(PART_BYTES),
            };
            read_pieces(store.clone(), read)
        };
        let offsets = stream::iter((0..file.size).step_by(PART_BYTES as usize));
        let mut pieces = offsets.then(read_part).try_flatten().boxed();
        let first = match pieces.try_next().await? {
            Some(piece) => DownloadFileResponse {
                data: piece.data,
                ..head
            },
            None => head,
        };
        Ok(stream::iter([Ok(first)]).chain(pieces).boxed().into())
    }

    async fn list_files(&self, request: Request<ListFilesRequest>) -> Answer<ListFilesResponse> {
        let reader = Identity::of(request.extensions(), READING)?.reader();
        let filter = request.into_inner();
        checks::id("run_id", filter.run_id.clone())?;
        checks::line("page_token", &filter.page_token, MAX_TOKEN_BYTES)?;
        let find = FindFilesRequest {
            tenant: reader.tenant,
            viewer: reader.viewer,
            filter: Some(filter),
        };
        let found = call(self.0.store.client().find_files(find)).await?;
        Ok(present(found.page)?.into())
    }
}

async fn read_pieces(
    store: Store,
    read: ReadFilesRequest,
) -> Result<Streamed<DownloadFileResponse>, Status> {
    let stored = call(store.client().read_files(read)).await?.files.pop();
    let gone = || Code::FileNotFound.because("the file has just been deleted or replaced");
    let data = stored.ok_or_else(gone)?.data;
    let piece = |bytes| DownloadFileResponse {
        file: None,
        data: data.slice_ref(bytes),
    };
    let pieces: Vec<_> = data.chunks(PIECE_BYTES).map(piece).collect();
    Ok(stream::iter(pieces).map(Ok).boxed())
}

fn own(identity: &Identity) -> FileOwner {
    FileOwner {
        tenant: identity.tenant(),
        principal: identity.principal(),
    }
}

fn upload_for(identity: &Identity, user: String) -> Result<FileHolder, Failure> {
    checks::user(&user)?;
    Ok(FileHolder {
        owner: Some(own(identity)),
        run_id: String::new(),
        user: identity.user(user)?,
    })
}
