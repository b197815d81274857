//! The `script` provider, which plays replies from a file.

use retinue_agent::{Completion, Item, Prompt, ProposedCall};
use retinue_config::Script;
use retinue_model::{Code, FinishReason, Usage};

use crate::{Fault, Listener, Update};

pub(crate) async fn play(
    script: &Script,
    prompt: &Prompt,
    listener: &dyn Listener,
) -> Result<Completion, Fault> {
    let mut input = "";
    let mut results = Vec::new();
    for item in &prompt.items {
        match &**item {
            Item::User(message) => {
                input = message.text();
                results.clear();
            }
            Item::Note(text) => {
                input = text;
                results.clear();
            }
            Item::Step { results: shown, .. } => {
                results = shown
                    .iter()
                    .map(|result| result.content.text().trim())
                    .collect()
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
            listener.tell(Update::Text(piece)).await;
        }
        tokio::time::sleep(pause).await;
    }
    let calls = scripted.calls.iter().map(|(name, arguments)| ProposedCall {
        name: name.clone(),
        arguments: arguments.to_string(),
        ..ProposedCall::default()
    });
    let usage = Some(Usage::ZERO);
    Ok(Completion {
        text,
        calls: calls.collect(),
        finish_reason: FinishReason::Stop,
        usage,
        ..Completion::default()
    })
}
