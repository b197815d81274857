//! `retinue files`, and the files that other commands send and show.

use std::{
    fs,
    io::{self, IsTerminal, Read, Write},
    path::Path,
    process::ExitCode,
};

use anyhow::{anyhow, ensure};
use retinue_mesh::{Api, call, pages};
use retinue_model::wire::or_empty;
use retinue_proto::{
    api::{DownloadFileRequest, File, ListFilesRequest},
    limits::MAX_FILE_BYTES,
};

use crate::{
    args::{FilesAction, Group},
    connect::{Need, with_api},
    listing, terminal,
};

/// `file_` and a SHA-256 in hex.
const ID_BYTES: usize = 69;

pub async fn run(
    Group { action, target }: Group<FilesAction>,
    json: bool,
) -> anyhow::Result<ExitCode> {
    with_api(&target, Need::Reading, async |api| {
        match action {
            FilesAction::List { run, limit } => {
                let files = pages(limit.limit.get(), async |page_size, page_token| {
                    let request = ListFilesRequest {
                        run_id: run.clone(),
                        page_size,
                        page_token,
                    };
                    let page = call(api.files().list_files(request)).await?;
                    Ok((page.files, page.next_page_token))
                });
                listing::table(
                    files.await?,
                    json,
                    ["NAME", "TYPE", "BYTES", "PATH OR ID"],
                    |file| {
                        let place = if file.path.is_empty() {
                            &file.id
                        } else {
                            &file.path
                        };
                        [
                            file.name.clone(),
                            file.media_type.clone(),
                            file.size.to_string(),
                            place.clone(),
                        ]
                    },
                )?;
            }
            FilesAction::Get { run, file, output } => {
                let data = download(&api, run, file).await?;
                write(&data, output.as_deref())?;
            }
        }
        Ok(ExitCode::SUCCESS)
    })
    .await
}

async fn download(
    api: &Api,
    run_id: String,
    file: String,
) -> Result<Vec<u8>, retinue_proto::Failure> {
    let mut wanted = DownloadFileRequest {
        run_id,
        ..Default::default()
    };
    if file.starts_with("file_") && file.len() == ID_BYTES {
        wanted.id = file;
    } else {
        wanted.path = file;
    }
    let mut pieces = call(api.files().download_file(wanted)).await?;
    let mut data = Vec::new();
    while let Some(piece) = pieces.message().await? {
        data.extend_from_slice(&piece.data);
    }
    Ok(data)
}

fn write(data: &[u8], output: Option<&Path>) -> anyhow::Result<()> {
    if let Some(path) = output {
        let written = fs::File::create_new(path).and_then(|mut file| file.write_all(data));
        return written.map_err(|error| anyhow!("cannot create {}: {error}", path.display()));
    }
    if !io::stdout().is_terminal() {
        return Ok(io::stdout().write_all(data)?);
    }
    let text = retinue_model::as_text(data);
    let text = text.ok_or_else(|| anyhow!("the file is not text; give --output FILE"))?;
    Ok(terminal::print(&terminal::printable(text.trim_end()))?)
}

/// One to send. The server tells its media type from its bytes.
pub fn read(path: &Path) -> anyhow::Result<File> {
    let place = path.display();
    let mut data = Vec::new();
    fs::File::open(path)
        .and_then(|file| file.take(MAX_FILE_BYTES as u64 + 1).read_to_end(&mut data))
        .map_err(|error| anyhow!("cannot read {place}: {error}"))?;
    ensure!(
        data.len() <= MAX_FILE_BYTES,
        "{place} is over the limit of {} MiB",
        MAX_FILE_BYTES >> 20
    );
    Ok(File {
        name: or_empty(path.file_name().map(|name| name.to_string_lossy())),
        data: data.into(),
        ..File::default()
    })
}

/// A line for each, with what `retinue files get` takes.
pub fn describe(files: &[File]) -> String {
    let line = |file: &File| format!("{} {}", file.name, file.id);
    files.iter().map(line).collect::<Vec<_>>().join("\n")
}
