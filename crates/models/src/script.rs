//! The `script` provider, which plays replies from a file.

use retinue_agent::{Item, Prompt};
use retinue_config::Script;
use retinue_proto::{
    Code,
    api::{FinishReason, Usage},
    mesh::{Reply, RequestedCall},
};

use crate::{Fault, Progress, Sink};

pub(crate) async fn play<T: From<Progress>>(
    script: &Script,
    prompt: &Prompt,
    sink: &Sink<'_, T>,
) -> Result<Reply, Fault> {
    let (mut input, mut results) = ("", Vec::new());
    for item in &prompt.items {
        match &**item {
            Item::User(text, _) | Item::Note(text) => (input, results) = (text, Vec::new()),
            Item::Step { results: shown, .. } => {
                results = shown.iter().map(|result| result.content.trim()).collect()
            }
        }
    }
    let agent = &prompt.agent.name;
    let scripted = script
        .reply(agent, input, prompt.own_steps as usize)
        .ok_or_else(|| {
            let cause = format!(
                "the script has no reply {} for agent `{agent}` and this input; add one",
                prompt.own_steps + 1
            );
            Fault::permanent(Code::ProviderFailed, cause)
        })?;

    let parts: Vec<_> = scripted
        .text
        .split("{results}")
        .map(|part| part.replace("{input}", input))
        .collect();
    let text = parts.join(&results.join("\n\n"));
    if !scripted.delay.is_zero() {
        let words: Vec<_> = text.split_inclusive(' ').collect();
        // The runtime's timers tick in milliseconds, so a long text goes out several words at a
        // time.
        let pieces: Vec<_> = words
            .chunks(words.len().div_ceil(100).max(1))
            .map(<[_]>::concat)
            .collect();
        let pause = scripted.delay / (pieces.len() as u32 + 1);
        for piece in pieces {
            tokio::time::sleep(pause).await;
            sink.send(Progress::Text(piece)).await;
        }
        tokio::time::sleep(pause).await;
    }
    let calls = scripted
        .calls
        .iter()
        .map(|(name, arguments)| RequestedCall {
            name: name.clone(),
            arguments: arguments.to_string(),
            ..RequestedCall::default()
        });
    let usage = Some(Usage::zero());
    Ok(Reply {
        text,
        calls: calls.collect(),
        finish_reason: FinishReason::Stop.into(),
        usage,
        ..Reply::default()
    })
}
