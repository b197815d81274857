//! Input guardrails, on the contents of text files.
//!
//! A message's files are read one at a time, and their text is not stored with the task. What is
//! stored is each file's verdict: to go on, a failure, or the masked copy.

use std::{
    sync::Arc,
    task::{Poll, ready},
};

use retinue_config::{Agent, Stage};
use retinue_model::{Answer, CaughtFile, File, FileKind};

use crate::{
    ConsultRequest,
    consult::{Key, consult},
    context::Context,
    guardrails::{Block, Subject, text_of},
};

/// Most gRPC servers refuse a message of 4 MiB, and would do so in every later turn too.
const MAY_BE_TOO_LARGE_BYTES: u32 = 4_000_000;

/// Gives the files that the guardrails changed, unless they block one.
pub(super) fn screen(
    cx: &mut Context,
    agents: &[Arc<Agent>],
    key: &Key,
    files: &[File],
) -> Poll<Result<Vec<CaughtFile>, Block>> {
    let mut caught_files = Vec::new();
    for file in files.iter().filter(|file| file.kind() == FileKind::Text) {
        let key = key.part(&file.id).withheld();
        match ready!(verdict(cx, agents, key, file))? {
            Answer::File(copy) => caught_files.push(CaughtFile {
                copy: Some((*copy).into()),
                ..lost(file)
            }),
            Answer::Failed(failure) => {
                return Poll::Ready(Err(Block {
                    failure,
                    is_outage: false,
                }));
            }
            _ => {}
        }
    }
    Poll::Ready(Ok(caught_files))
}

/// A file that has gone with its blocked message.
pub(super) fn lost(file: &File) -> CaughtFile {
    CaughtFile {
        original: Some(file.clone().into()),
        ..CaughtFile::default()
    }
}

fn verdict(
    cx: &mut Context,
    agents: &[Arc<Agent>],
    key: Key,
    file: &File,
) -> Poll<Result<Answer, Block>> {
    if let Some(ruling) = cx.withheld.ruling(key.as_str()) {
        return Poll::Ready(Ok(ruling.answer.clone()));
    }
    if cx.outbox.has_consult(key.as_str()) {
        return Poll::Pending;
    }
    let read = |_: &Context| ConsultRequest::ReadText(file.clone());
    let written = match ready!(consult(cx, key.part("text").in_memory(), read)) {
        Answer::Text(written) => written,
        failed => return Poll::Ready(Ok(failed)),
    };
    let subject = Subject::new(Stage::Input, key.clone(), written.as_str()).of_file(&file.name);
    let screened = ready!(subject.screen_by(cx, agents)).map(text_of);
    let answer = match screened {
        Ok(passed) if passed == written => Answer::Proceed,
        Ok(masked) => {
            let store = |_: &Context| ConsultRequest::StoreCopy(file.clone(), masked);
            let stored = consult(cx, key.clone(), store);
            cx.withheld.forget_rulings_under(key.as_str());
            return stored.map(Ok);
        }
        Err(block) if block.is_outage && file.size < MAY_BE_TOO_LARGE_BYTES => {
            return Poll::Ready(Err(block));
        }
        Err(block) => Answer::Failed(block.failure),
    };
    cx.withheld.forget_rulings_under(key.as_str());
    cx.withheld.hold_ruling(key.ruling(answer.clone()));
    Poll::Ready(Ok(answer))
}
