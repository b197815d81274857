//! Sending spans to the collector in requests that it can take, so that what it refuses of one run
//! costs no other run its spans.

use std::sync::{Arc, LazyLock};

use opentelemetry::{Value, global, metrics::Counter};
use opentelemetry_sdk::{
    error::OTelSdkError,
    trace::{SpanData, SpanExporter},
};
use tokio::time::{Instant, timeout_at};

/// Collectors take 4 MiB by default. The rest is for the resource, and for errors in our estimate.
const MAX_REQUEST_BYTES: usize = 3 << 20;
const MAX_REQUEST_SPANS: usize = 512;

/// No collector's limit on size is taken to be lower than this.
const SMALL_REQUEST_BYTES: usize = 512 << 10;

/// After this many parcels in a row have failed by themselves, the fault is not theirs.
const MAX_FAILURES_IN_A_ROW: u32 = 3;

/// An attribute that is longer than this holds content.
const MAX_LABEL_BYTES: usize = 1024;

/// The collector of traces.
#[derive(Clone, Debug)]
pub struct Collector(Arc<opentelemetry_otlp::SpanExporter>);

/// The parcels that may be sent again, and why they did not arrive.
#[derive(Default)]
pub struct Unsent {
    /// Their places among those that were given.
    pub parcels: Vec<usize>,
    /// The last failure.
    pub cause: Option<String>,
}

struct Refusal {
    kind: RefusalKind,
    cause: String,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum RefusalKind {
    /// It would take less.
    TooLarge,
    /// Over gRPC, one status stands for that and for a rate limit.
    Exhausted,
    /// It will never take these spans.
    Invalid,
    /// It failed, perhaps over these spans and perhaps only for now.
    Broken,
    /// It takes nothing now, whatever is sent.
    Away,
}

impl Collector {
    pub(crate) fn new(otlp: opentelemetry_otlp::SpanExporter) -> Self {
        count_dropped(0);
        Self(Arc::new(otlp))
    }

    /// Each parcel has the spans of one run. Those that the collector will never take are dropped.
    pub async fn send(&self, parcels: &[Vec<SpanData>], deadline: Instant) -> Unsent {
        let mut unsent = Unsent::default();
        let filled = (0..parcels.len()).filter(|index| !parcels[*index].is_empty());
        let mut loads = pack(filled, |index| Size::of(&parcels[*index]));
        let mut failures_in_a_row = 0;
        while let Some(load) = loads.pop() {
            let spans: Vec<_> = load.iter().flat_map(|index| &parcels[*index]).collect();
            let sent = timeout_at(deadline, self.send_in_parts(spans)).await;
            let Err(mut refusal) = sent.unwrap_or_else(|_| Err(Refusal::silence())) else {
                failures_in_a_row = 0;
                continue;
            };
            if refusal.kind == RefusalKind::Broken && load.len() == 1 {
                failures_in_a_row += 1;
                if failures_in_a_row == MAX_FAILURES_IN_A_ROW {
                    refusal.kind = RefusalKind::Away;
                }
            }
            match refusal.kind {
                RefusalKind::Away | RefusalKind::Exhausted => {
                    unsent.parcels.extend(load);
                    unsent.parcels.extend(loads.drain(..).flatten());
                    unsent.cause = Some(refusal.cause);
                }
                _ if load.len() > 1 => loads.extend(load.into_iter().map(|index| vec![index])),
                RefusalKind::Broken => {
                    unsent.parcels.extend(load);
                    unsent.cause = Some(refusal.cause);
                }
                RefusalKind::Invalid | RefusalKind::TooLarge => {
                    let spans = &parcels[load[0]];
                    let trace_id = spans[0].span_context.trace_id().to_string();
                    tracing::warn!(
                        trace_id,
                        "the collector has refused spans: {}",
                        refusal.cause
                    );
                    count_dropped(spans.len());
                }
            }
        }
        unsent
    }

    /// Goes on past a part that is invalid, and reports that at the end.
    async fn send_in_parts(&self, spans: Vec<&SpanData>) -> Result<(), Refusal> {
        let mut parts = pack(spans, |span| Size::of([*span]));
        let mut outcome = Ok(());
        while let Some(mut part) = parts.pop() {
            let mut sent = self.request(part.iter().copied().cloned().collect()).await;
            let kind = sent.as_ref().err().map(|refusal| refusal.kind);
            let may_be_too_large = kind == Some(RefusalKind::Exhausted)
                && part.len() > 1
                && Size::of(part.iter().copied()).bytes > SMALL_REQUEST_BYTES;
            if kind == Some(RefusalKind::TooLarge) || may_be_too_large {
                if part.len() > 1 {
                    parts.push(part.split_off(part.len() / 2));
                    parts.push(part);
                    continue;
                }
                // Its children need it more than anybody needs its content.
                sent = self.request(vec![without_content(part[0])]).await;
            }
            match sent {
                Ok(()) => {}
                Err(refusal) if refusal.is_final() => outcome = Err(refusal),
                Err(refusal) => return Err(refusal),
            }
        }
        outcome
    }

    async fn request(&self, spans: Vec<SpanData>) -> Result<(), Refusal> {
        self.0.export(spans).await.map_err(Refusal::from)
    }
}

impl Refusal {
    fn silence() -> Self {
        Self {
            kind: RefusalKind::Away,
            cause: "the collector did not answer in time".to_owned(),
        }
    }

    fn is_final(&self) -> bool {
        matches!(self.kind, RefusalKind::Invalid | RefusalKind::TooLarge)
    }
}

/// The library gives the status only in its message.
impl From<OTelSdkError> for Refusal {
    fn from(error: OTelSdkError) -> Self {
        let cause = match error {
            OTelSdkError::InternalFailure(message) => message,
            other => other.to_string(),
        };
        // A wrong key or address is mended by an operator, so the spans wait for that.
        let kind = match cause.split_once(" code: ").map(|(_, status)| status) {
            Some("413" | "OutOfRange") => RefusalKind::TooLarge,
            Some("400" | "422" | "InvalidArgument") => RefusalKind::Invalid,
            Some("ResourceExhausted") => RefusalKind::Exhausted,
            // A firewall forbids particular content.
            Some("403" | "500" | "Internal" | "Unknown") => RefusalKind::Broken,
            _ => RefusalKind::Away,
        };
        Self { kind, cause }
    }
}

/// Counts spans that will never reach the collector.
pub fn count_dropped(spans: usize) {
    static DROPPED: LazyLock<Counter<u64>> = LazyLock::new(|| {
        global::meter("retinue")
            .u64_counter("retinue.spans.dropped")
            .with_description("Spans that the collector refused, or that were given up")
            .build()
    });
    DROPPED.add(spans as u64, &[]);
}

fn without_content(span: &SpanData) -> SpanData {
    let mut outline = span.clone();
    outline
        .attributes
        .retain(|attribute| bytes_in(&attribute.value) <= MAX_LABEL_BYTES);
    outline
}

#[derive(Clone, Copy, Default)]
struct Size {
    spans: usize,
    bytes: usize,
}

impl Size {
    fn of<'a>(spans: impl IntoIterator<Item = &'a SpanData>) -> Self {
        let mut size = Self::default();
        for span in spans {
            size.spans += 1;
            size.bytes += MAX_LABEL_BYTES + span.name.len();
            for attribute in &span.attributes {
                size.bytes += attribute.key.as_str().len() + bytes_in(&attribute.value);
            }
            if let opentelemetry::trace::Status::Error { description } = &span.status {
                size.bytes += description.len();
            }
        }
        size
    }
}

fn bytes_in(value: &Value) -> usize {
    match value {
        Value::String(text) => text.as_str().len(),
        _ => 0,
    }
}

/// Groups that each fit one request, unless a single item does not.
fn pack<T>(items: impl IntoIterator<Item = T>, size_of: impl Fn(&T) -> Size) -> Vec<Vec<T>> {
    let mut groups: Vec<Vec<T>> = Vec::new();
    let mut filled = Size::default();
    for item in items {
        let size = size_of(&item);
        filled.spans += size.spans;
        filled.bytes += size.bytes;
        let fits = filled.spans <= MAX_REQUEST_SPANS && filled.bytes <= MAX_REQUEST_BYTES;
        match groups.last_mut() {
            Some(group) if fits => group.push(item),
            _ => {
                groups.push(vec![item]);
                filled = size;
            }
        }
    }
    groups
}
