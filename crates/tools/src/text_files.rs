//! Reading a text file for guardrails, and storing what they make of it.

use retinue_mesh::{Files, NewFile};
use retinue_model::{Code, Failure, File, RunContext, as_text};
use retinue_proto::limits::MAX_FILE_BYTES;

pub(crate) async fn read(files: &Files, run: &RunContext, file: &File) -> Result<String, Failure> {
    let contents = files.read(run, std::slice::from_ref(file)).await?;
    let text = contents.get(&file.id).and_then(|data| as_text(data));
    let unreadable =
        || Code::FileNotFound.because(format!("guardrails cannot read `{}`", file.name));
    Ok(text.ok_or_else(unreadable)?.into_owned())
}

pub(crate) async fn store_copy(
    files: &Files,
    run: &RunContext,
    original: &File,
    text: &str,
) -> Result<File, Failure> {
    if text.len() > MAX_FILE_BYTES {
        return Err(Code::GuardrailBlocked.because(format!(
            "`{}` is over {} MiB once it is masked; send it in parts",
            original.name,
            MAX_FILE_BYTES >> 20
        )));
    }
    let mut copy = NewFile::examine(original.name.clone(), text.to_owned().into()).await?;
    copy.file.media_type.clone_from(&original.media_type);
    files.store(run, std::slice::from_ref(&copy)).await?;
    Ok(copy.file)
}
