//! `retinue run` and `retinue chat`.

use std::{
    io::{self, IsTerminal, Read},
    path::Path,
    process::ExitCode,
};

use anyhow::{anyhow, ensure};
use retinue_mesh::{Api, call};
use retinue_model::wire::or_empty;
use retinue_proto::{
    Code, Failure,
    api::{
        BusyPolicy, GetAgentRequest, GetSessionRequest, Image, RunState, StreamRunRequest,
        image::Source,
    },
    ids,
};

use crate::{
    args::{self, IfBusy},
    ask::Keyboard,
    connect::{Need, with_api},
    files,
    follow::{self, Follower, Stance},
    history,
    serve::Signals,
    terminal::note,
};

/// What a request may hold.
const MAX_PROMPT_BYTES: u64 = 4 << 20;

pub async fn run(args: args::Run, json: bool) -> anyhow::Result<ExitCode> {
    let (input, keyboard) = match args.prompt.filter(|prompt| prompt != "-") {
        Some(prompt) => (prompt, Keyboard::Stdin),
        None => (read_prompt()?, Keyboard::Terminal),
    };
    let images = args
        .image
        .iter()
        .map(|path| read_image(path))
        .collect::<Result<_, _>>()?;
    let files = args
        .file
        .iter()
        .map(|path| files::read(path))
        .collect::<Result<_, _>>()?;
    let history = args
        .history
        .as_deref()
        .map_or(Ok(Vec::new()), history::read)?;
    let agent = args.agent.clone();
    let session_id = args.session.unwrap_or_default();
    let if_busy = match args.if_busy {
        None => BusyPolicy::Unspecified,
        // Nothing else can be using the file, and this command finishes no run but its own, so it
        // would wait for ever.
        Some(IfBusy::Queue)
            if args.target.server.is_none()
                && args.target.engine.database.sqlite_file().is_some() =>
        {
            BusyPolicy::Unspecified
        }
        Some(IfBusy::Queue) => BusyPolicy::Queue,
        Some(IfBusy::Interrupt) => BusyPolicy::Interrupt,
    };
    let request = StreamRunRequest {
        agent,
        input,
        session_id,
        images,
        files,
        history,
        if_busy: if_busy.into(),
        request_id: or_empty(args.request_id),
        ..args.labels.request()
    };
    with_api(
        &args.target,
        Need::Starting(Some(&args.agent)),
        async |api| {
            let run = Follower::new(&api, Stance::Owner(keyboard))?
                .start(request)
                .await;
            follow::report(
                &run.map_err(|error| advise_on_busy_file(error, &args.target))?,
                &args.target,
                json,
            )
        },
    )
    .await
}

/// The server's advice, to wait or to queue, does not hold where this process is the only one.
fn advise_on_busy_file(error: anyhow::Error, target: &args::Target) -> anyhow::Error {
    let is_alone = target.server.is_none() && target.engine.database.sqlite_file().is_some();
    match error.downcast_ref::<Failure>() {
        Some(Failure {
            code: code @ (Code::SessionBusy | Code::SessionAwaitingApproval),
            message,
        }) if is_alone => {
            let cause = message
                .split_once(';')
                .map_or(message.as_str(), |(cause, _)| cause);
            code.because(format!(
                "{cause}; go on with it by `retinue runs watch`, or cancel it with --if-busy \
                 interrupt"
            ))
            .into()
        }
        _ => error,
    }
}

fn read_prompt() -> anyhow::Result<String> {
    if io::stdin().is_terminal() {
        note("Type the message, then Ctrl-D.");
    }
    let mut bytes = Vec::new();
    io::stdin()
        .take(MAX_PROMPT_BYTES + 1)
        .read_to_end(&mut bytes)?;
    ensure!(
        bytes.len() as u64 <= MAX_PROMPT_BYTES,
        "the message on stdin is over the limit of 4 MiB"
    );
    let text = String::from_utf8(bytes)
        .map_err(|_| anyhow!("the message on stdin is not UTF-8 text; convert it"))?;
    Ok(text.trim_start_matches('\u{feff}').trim_end().to_owned())
}

fn read_image(path: &Path) -> anyhow::Result<Image> {
    let data =
        std::fs::read(path).map_err(|error| anyhow!("cannot read {}: {error}", path.display()))?;
    let media_type = Image::media_type_of(&data)
        .ok_or_else(|| anyhow!("{} is not a PNG, JPEG, GIF or WebP file", path.display()))?;
    Ok(Image {
        media_type: media_type.to_owned(),
        source: Some(Source::Data(data)),
    })
}

pub async fn chat(args: args::Chat, json: bool) -> anyhow::Result<ExitCode> {
    let session_id = args.session.unwrap_or_else(|| ids::new_session("chat"));
    with_api(
        &args.target,
        Need::Starting(Some(&args.agent)),
        async |api| {
            call(api.agents().get_agent(GetAgentRequest {
                name: args.agent.clone(),
            }))
            .await?;
            let mut unfinished = unfinished_run(&api, &session_id).await?;
            let mut status = ExitCode::SUCCESS;
            note(&format!(
                "Ctrl-C stops an answer, and Ctrl-D ends the chat. To come back to it: \
            --session {session_id}"
            ));
            loop {
                let follower = || Follower::new(&api, Stance::Owner(Keyboard::Stdin));
                let run = if let Some(run_id) = unfinished.take() {
                    follower()?.join(run_id).await?
                } else {
                    let mut signals = Signals::listen()?;
                    let input = tokio::select! {
                        line = Keyboard::Stdin.line(">") => line,
                        () = signals.next() => {
                            note("");
                            return Ok(follow::INTERRUPTED.into());
                        }
                    };
                    let Some(input) = input else {
                        return Ok(status);
                    };
                    if input.is_empty() {
                        continue;
                    }
                    let agent = args.agent.clone();
                    let session_id = session_id.clone();
                    follower()?
                        .start(StreamRunRequest {
                            agent,
                            input,
                            session_id,
                            ..args.labels.request()
                        })
                        .await?
                };
                status = follow::report(&run, &args.target, json)?;
                if run.state() == RunState::Paused {
                    return Ok(status);
                }
            }
        },
    )
    .await
}

async fn unfinished_run(api: &Api, session_id: &str) -> anyhow::Result<Option<String>> {
    let own = GetSessionRequest {
        include_messages: false,
        session_id: session_id.to_owned(),
        principal: api.principal().await?,
    };
    match call(api.sessions().get_session(own)).await {
        Err(failure) if failure.code == Code::SessionNotFound => Ok(None),
        found => Ok(found?
            .session
            .filter(|session| session.state() != RunState::Done)
            .map(|session| session.last_run_id)),
    }
}
