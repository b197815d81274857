//! `FileService`.

use futures::{StreamExt, stream};
use retinue_config::Scope;
use retinue_mesh::call;
use retinue_proto::{
    Code, Failure,
    api::{file_service_server::FileService, *},
    mesh::{FileHolder, FileOwner, FindFilesRequest, LocateFileRequest, ReadFilesRequest},
};
use tonic::Request;

use super::{Answer, Streamed, attachments, checks, present, runs::READING};
use crate::{Gateway, identity::Identity};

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
        let read = ReadFilesRequest {
            owner: located.owner,
            ids: vec![file.id.clone()],
        };
        let stored = call(self.0.store.client().read_files(read))
            .await?
            .files
            .pop();
        let gone = || Code::FileNotFound.because("the file has just been deleted or replaced");
        let data = stored.ok_or_else(gone)?.data;
        let piece = |bytes| DownloadFileResponse {
            file: None,
            data: data.slice_ref(bytes),
        };
        let mut pieces: Vec<_> = data.chunks(PIECE_BYTES).map(piece).collect();
        if pieces.is_empty() {
            pieces.push(DownloadFileResponse::default());
        }
        pieces[0].file = Some(file);
        Ok(stream::iter(pieces).map(Ok).boxed().into())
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
