//! The tools that an extension or an MCP server last listed.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use retinue_config::{Listed, Source, Tool};
use retinue_mesh::lock;
use retinue_model::Code;
use tokio::time::{Instant, timeout, timeout_at};
use tokio_util::sync::CancellationToken;

use crate::fault::{Absence, Fault};

/// How long a list is used before the source is asked again, and how long a failure to get one is.
const FRESH_FOR: Duration = Duration::from_secs(15);
const FAILED_FOR: Duration = Duration::from_millis(500);

/// How long after a refresh began runs wait for it, if there is an older list. A source that is
/// well answers in that time, so no run acts on a tool as it was hours ago.
const WORTH_WAITING: Duration = Duration::from_millis(500);

pub(crate) type Listing = Result<Vec<Arc<Tool>>, Fault>;

/// What a source says when it is asked; `None` leaves the last list as it is.
pub(crate) type Asked = Result<Option<Vec<Listed>>, Fault<String>>;

#[derive(Clone, Default)]
pub(crate) struct ListingCache(Arc<Mutex<State>>);

#[derive(Clone, Default)]
struct State {
    last: Option<Last>,
    refresh: Option<Refresh>,
    /// A list that was asked for before this has run out.
    expired_at: Option<Instant>,
}

#[derive(Clone)]
struct Last {
    listing: Listing,
    /// What the source said, so that the same is not compiled again.
    listed: Arc<[Listed]>,
    asked_at: Instant,
    until: Instant,
    /// Whether the source failed when it was last asked.
    is_away: bool,
}

#[derive(Clone)]
struct Refresh {
    began: Instant,
    ended: CancellationToken,
}

impl ListingCache {
    /// The last list, however old.
    pub fn last_tools(&self) -> Option<Vec<Arc<Tool>>> {
        lock(&self.0).last.as_ref()?.listing.as_ref().ok().cloned()
    }

    /// The source's tools may have changed.
    pub fn expire(&self) {
        lock(&self.0).expired_at = Some(Instant::now());
    }

    /// Starts from another's list, unless this has one already.
    pub fn inherit(&self, other: &Self) {
        let theirs = lock(&other.0).last.clone();
        let mut state = lock(&self.0);
        if state.last.is_none() {
            state.last = theirs;
        }
    }

    /// Runs `ask` in the background if the last listing has run out. While the source is away its
    /// last list stands, so that only calls to it wait and not whole runs.
    pub async fn get<F>(&self, source: &Arc<Source>, ask: impl FnOnce() -> F) -> Listing
    where
        F: Future<Output = Asked> + Send + 'static,
    {
        let (last, refresh) = {
            let mut state = lock(&self.0);
            if let Some(last) = state.last.as_ref().filter(|last| {
                Instant::now() < last.until && state.expired_at < Some(last.asked_at)
            }) {
                return last.listing.clone();
            }
            let refresh = state
                .refresh
                .get_or_insert_with(|| self.refresh(source, ask()))
                .clone();
            (state.last.clone(), refresh)
        };
        match last {
            Some(last) if last.is_away && (last.listing.is_ok() || source.is_optional()) => {}
            Some(Last { listing: Ok(_), .. }) => {
                timeout_at(refresh.began + WORTH_WAITING, refresh.ended.cancelled())
                    .await
                    .ok();
            }
            Some(_) | None => refresh.ended.cancelled().await,
        }
        match &lock(&self.0).last {
            Some(last) => last.listing.clone(),
            None => Err(Code::Internal.because("a tool list was lost").into()),
        }
    }

    fn refresh(
        &self,
        source: &Arc<Source>,
        ask: impl Future<Output = Asked> + Send + 'static,
    ) -> Refresh {
        let ended = CancellationToken::new();
        let ending = ended.clone().drop_guard();
        let began = Instant::now();
        let shared = self.0.clone();
        let source = source.clone();
        tokio::spawn(async move {
            let late = |_| Fault::away("it did not answer in time".to_owned(), Absence::Silent);
            let asked = timeout(source.timeout(), ask).await.map_err(late).flatten();
            let before = lock(&shared).last.clone();
            let last = after_asking(&source, asked, before, began);
            let mut state = lock(&shared);
            state.last = last;
            state.refresh = None;
            drop(ending);
        });
        Refresh { began, ended }
    }
}

fn after_asking(
    source: &Arc<Source>,
    asked: Asked,
    before: Option<Last>,
    asked_at: Instant,
) -> Option<Last> {
    let name = &source.name;
    let unusable = |cause| {
        Code::ToolSourceFailed.because(format!("cannot use the tools of `{name}`: {cause}"))
    };
    let is_away = asked.is_err();
    let was_away = before.as_ref().is_some_and(|before| before.is_away);
    if let (Err(fault), false) = (&asked, was_away) {
        tracing::warn!("cannot list the tools of `{name}`: {}", fault.error);
    }
    let listed = match (&asked, &before) {
        (Ok(Some(listed)), _) => listed.as_slice().into(),
        (_, Some(before)) => before.listed.clone(),
        (_, None) => Arc::default(),
    };
    let listing = match (asked, before) {
        (Ok(None), before) => return before,
        (_, Some(before)) if before.listing.is_ok() && before.listed == listed => before.listing,
        (Ok(Some(listed)), _) => adopt(source, listed).map_err(|cause| unusable(cause).into()),
        (Err(fault), _) => Err(fault.map(unusable)),
    };
    let life = if listing.is_ok() {
        FRESH_FOR
    } else {
        FAILED_FOR
    };
    Some(Last {
        listing,
        listed,
        asked_at,
        until: Instant::now() + life,
        is_away,
    })
}

/// In the order of their names, so that prompts stay the same whatever order a source lists them
/// in.
fn adopt(source: &Arc<Source>, mut listed: Vec<Listed>) -> Result<Vec<Arc<Tool>>, String> {
    source.check_settings(&listed)?;
    listed.sort_by(|left, right| left.name.cmp(&right.name));
    listed.dedup_by(|left, right| left.name == right.name);
    let mut tools = Vec::new();
    for tool in listed {
        let name = format!("{}/{}", source.name, tool.name.escape_debug());
        match source.adopt(tool) {
            Ok(tool) => tools.push(Arc::new(tool)),
            Err(cause) => {
                tracing::warn!("leaving out `{name}`, whose schema is not usable: {cause}")
            }
        }
    }
    Ok(tools)
}
