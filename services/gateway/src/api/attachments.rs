//! The files that a caller sends. They are checked and stored here, so that no other service
//! carries their bytes.

use std::mem;

use retinue_mesh::{NewFile, call};
use retinue_model::{BINARY, File, FileKind, MAX_FILES, MAX_NAME_BYTES, clip, wire};
use retinue_proto::{
    Code, Failure,
    api::{self, Run, StartRunRequest},
    limits::MAX_FILE_BYTES,
    mesh::{FileHolder, FileOwner, HoldFilesRequest, LaunchRequest, ReleaseFilesRequest},
};

use super::{checks, checks::invalid, present};
use crate::Gateway;

/// In a start's message and its history together.
const MAX_FILES_IN_START: usize = 200;
const MAX_MEDIA_TYPE_BYTES: usize = 127;

/// The files that are held for a run which is about to start.
struct Held {
    holder: FileHolder,
    ids: Vec<String>,
    /// Those that the caller named by their ids.
    uploads: Vec<String>,
}

impl Gateway {
    /// Has the orchestrator start a run, once its files are stored.
    pub(super) async fn start(&self, mut request: LaunchRequest) -> Result<Run, Failure> {
        let mut held = None;
        if request
            .start
            .as_mut()
            .is_some_and(|start| files_of(start).next().is_some())
        {
            held = Some(Box::pin(self.hold_files_of(&mut request)).await?);
        }
        let launched = call(self.0.orchestrator.client().launch(request)).await;
        let run = launched.and_then(|launched| present(launched.run));
        if let Some(held) = held {
            Box::pin(self.end_holds(held, run.as_ref())).await;
        }
        run
    }

    async fn hold_files_of(&self, request: &mut LaunchRequest) -> Result<Held, Failure> {
        let caller = present(request.caller.clone())?;
        let start = present(request.start.as_mut())?;
        let holder = FileHolder {
            owner: Some(FileOwner {
                tenant: caller.tenant,
                principal: caller.principal,
            }),
            run_id: request.run_id.clone(),
            user: start.user.clone(),
        };
        check_amounts(start)?;
        let mut given = Vec::new();
        let mut by_id = Vec::new();
        for file in files_of(start) {
            if file.id.is_empty() {
                let new = examine(mem::take(file)).await?;
                *file = new.file.clone().into();
                given.push(new.into());
            } else if file.data.is_empty() {
                checks::id("id", file.id.clone())?;
                by_id.push(file);
            } else {
                return Err(invalid("a file has its `data` or its `id`, and not both"));
            }
        }
        let uploads: Vec<_> = by_id.iter().map(|file| file.id.clone()).collect();
        let ids = given.iter().map(|file: &api::File| file.id.clone());
        let held = Held {
            ids: ids.chain(uploads.iter().cloned()).collect(),
            holder: holder.clone(),
            uploads,
        };
        let found = self.hold_files(holder, given, held.uploads.clone()).await?;
        for (file, stored) in by_id.into_iter().zip(found) {
            match as_described(stored.into(), file) {
                Ok(described) => *file = described.into(),
                Err(failure) => {
                    self.end_holds(held, Err(&failure)).await;
                    return Err(failure);
                }
            }
        }
        Ok(held)
    }

    pub(super) async fn hold_files(
        &self,
        holder: FileHolder,
        given: Vec<api::File>,
        ids: Vec<String>,
    ) -> Result<Vec<api::File>, Failure> {
        let request = HoldFilesRequest {
            holder: Some(holder),
            given,
            ids,
        };
        Ok(call(self.0.store.client().hold_files(request)).await?.found)
    }

    pub(super) async fn release_files(
        &self,
        holder: FileHolder,
        ids: Vec<String>,
    ) -> Result<(), Failure> {
        let request = ReleaseFilesRequest {
            holder: Some(holder),
            ids,
        };
        call(self.0.store.client().release_files(request))
            .await
            .map(drop)
    }

    /// A run that has started takes over its uploads, so that they go when it does. Any hold that
    /// cannot be ended now expires by itself.
    async fn end_holds(&self, held: Held, outcome: Result<&Run, &Failure>) {
        let Held {
            holder,
            ids,
            uploads,
        } = held;
        match outcome {
            Ok(run) if run.id == holder.run_id => {
                let mut users = vec![String::new(), run.user.clone()];
                users.dedup();
                for user in users.into_iter().filter(|_| !uploads.is_empty()) {
                    let upload = FileHolder {
                        owner: holder.owner.clone(),
                        run_id: String::new(),
                        user,
                    };
                    self.release_files(upload, uploads.clone()).await.ok();
                }
            }
            // The run may have been stored all the same.
            Err(failure) if failure.is_transient() => {}
            Ok(_) | Err(_) => {
                self.release_files(holder, ids).await.ok();
            }
        }
    }
}

fn files_of(start: &mut StartRunRequest) -> impl Iterator<Item = &mut api::File> {
    let of_history = start
        .history
        .iter_mut()
        .flat_map(|message| &mut message.files);
    start.files.iter_mut().chain(of_history)
}

fn check_amounts(start: &mut StartRunRequest) -> Result<(), Failure> {
    let of_history = start.history.iter().map(|message| message.files.len());
    let is_crowded = of_history
        .chain([start.files.len()])
        .any(|count| count > MAX_FILES);
    if is_crowded || files_of(start).count() > MAX_FILES_IN_START {
        return Err(invalid(format!(
            "a message may have {MAX_FILES} files, and a start {MAX_FILES_IN_START} in all"
        )));
    }
    check_bytes(files_of(start).map(|file| file.data.len()).sum())
}

fn check_bytes(bytes: usize) -> Result<(), Failure> {
    if bytes <= MAX_FILE_BYTES {
        return Ok(());
    }
    Err(Code::RequestTooLarge.because(format!(
        "a file may have {0} MiB, and so may the `data` of a request's files together; send a \
         smaller one, or upload each by itself",
        MAX_FILE_BYTES >> 20
    )))
}

/// Checks a file that comes with its bytes.
pub(super) async fn examine(given: api::File) -> Result<NewFile, Failure> {
    check_bytes(given.data.len())?;
    if given.name.is_empty() {
        return Err(invalid("a file needs a `name`, such as invoice.pdf"));
    }
    if given.data.is_empty() {
        return Err(invalid(format!(
            "the file {:?} is empty; give its `data`",
            clip(&given.name, 100)
        )));
    }
    let new = NewFile::examine(String::new(), given.data.clone()).await?;
    Ok(NewFile {
        file: as_described(new.file, &given)?,
        ..new
    })
}

/// `file` has what its bytes show. It gets the name and the media type that the caller has given,
/// unless they cannot be right.
fn as_described(mut file: File, given: &api::File) -> Result<File, Failure> {
    if !given.name.is_empty() {
        file.name.clone_from(&given.name);
    }
    let name = &file.name;
    if name.len() > MAX_NAME_BYTES || name.trim().is_empty() || name.contains(char::is_control) {
        return Err(invalid(format!(
            "a file's `name` must be 1 to {MAX_NAME_BYTES} bytes, with no control characters"
        )));
    }
    let actual = &file.media_type;
    let declared = essence(&given.media_type);
    let is_token = |byte: u8| byte.is_ascii_alphanumeric() || b"/+-._".contains(&byte);
    let is_usable = declared.len() <= MAX_MEDIA_TYPE_BYTES && declared.bytes().all(is_token);
    match file.kind() {
        FileKind::Other => Err(invalid(format!(
            "the file {name:?} is of no kind that a message can have, whatever its `media_type`; \
             send a PDF, a PNG, JPEG, GIF or WebP picture, or text saved as UTF-8"
        ))),
        _ if declared.is_empty() || declared == BINARY || declared == *actual => Ok(file),
        FileKind::Text if is_usable && FileKind::of(&declared) == FileKind::Text => Ok(File {
            media_type: declared,
            ..file
        }),
        _ => Err(invalid(format!(
            "the `media_type` of the file {name:?} is {:?}, but its bytes are {actual}; correct \
             it, or leave it out",
            clip(&declared, 100)
        ))),
    }
}

/// Without parameters such as `charset`, and in the usual spelling.
fn essence(media_type: &str) -> String {
    let essence = wire::or_empty(media_type.split(';').next());
    match essence.trim().to_ascii_lowercase().as_str() {
        "image/jpg" => "image/jpeg".to_owned(),
        usual => usual.to_owned(),
    }
}
