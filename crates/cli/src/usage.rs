//! `retinue usage`.

use std::{io, process::ExitCode};

use retinue_mesh::{Api, call};
use retinue_proto::{
    Failure,
    api::{GetUsageRequest, GetUsageResponse, UsageDimension, UsageTotals},
};

use crate::{
    args::Usage,
    connect::{Need, with_api},
    listing::{self, word},
    terminal::{self, note},
};

const FIGURES: [&str; 5] = ["CALLS", "INPUT", "CACHED", "OUTPUT", "COST"];

pub async fn run(args: Usage, json: bool) -> anyhow::Result<ExitCode> {
    let request = args.request();
    let group_by: Vec<_> = request.group_by().collect();
    with_api(&args.target, Need::Reading, async |api| {
        let usage = read(&api, request, args.limit.get()).await?;
        if !usage.next_page_token.is_empty() {
            listing::note_more(usage.rows.len());
        }
        if json {
            terminal::print_json(&usage)?;
        } else {
            print(&usage, &group_by)?;
        }
        Ok(ExitCode::SUCCESS)
    })
    .await
}

/// Up to `limit` rows as one page.
async fn read(
    api: &Api,
    mut request: GetUsageRequest,
    limit: usize,
) -> Result<GetUsageResponse, Failure> {
    let mut all = GetUsageResponse::default();
    loop {
        request.page_size = (limit - all.rows.len()).min(1000) as u32;
        let page = call(api.usage().get_usage(request.clone())).await?;
        all.rows.extend(page.rows);
        all.total = all.total.or(page.total);
        all.next_page_token = page.next_page_token;
        if all.next_page_token.is_empty() || all.rows.len() >= limit {
            return Ok(all);
        }
        request.page_token.clone_from(&all.next_page_token);
    }
}

fn print(usage: &GetUsageResponse, group_by: &[UsageDimension]) -> io::Result<()> {
    let Some(total) = usage.total.filter(|_| !usage.rows.is_empty()) else {
        note("Nothing was used.");
        return Ok(());
    };
    let names = group_by
        .iter()
        .map(|by| word(by.as_str_name()).to_uppercase());
    let mut lines = vec![names.chain(FIGURES.map(str::to_owned)).collect()];
    for row in &usage.rows {
        let mut cells = Vec::new();
        for dimension in group_by {
            cells.push(match row.value(*dimension) {
                "" => "-".to_owned(),
                value => value.to_owned(),
            });
        }
        cells.extend(row.totals.iter().flat_map(figures));
        lines.push(cells);
    }
    let mut last = vec![String::new(); group_by.len()];
    last[0] = "Total".to_owned();
    last.extend(figures(&total));
    lines.push(last);
    listing::columns(&lines)?;

    for (calls, what) in [
        (
            total.estimated_calls,
            "were cut short, and are counted as estimates",
        ),
        (total.calls_without_tokens, "reported no tokens"),
        (
            total.calls_without_cost,
            "have no known cost; `prices` gives models theirs",
        ),
    ] {
        if calls > 0 {
            note(&format!("{calls} call(s) {what}."));
        }
    }
    Ok(())
}

fn figures(totals: &UsageTotals) -> [String; 5] {
    let calls = totals.model_calls + totals.estimated_calls;
    // A sum that leaves calls out is a lower bound, and one that leaves all out is no figure.
    let qualified = |figure: String, left_out: u64| match left_out {
        0 => figure,
        _ if left_out >= calls => "?".to_owned(),
        _ => format!("{figure}+"),
    };
    let tokens = |count: u64| qualified(count.to_string(), totals.calls_without_tokens);
    [
        calls.to_string(),
        tokens(totals.input_tokens),
        tokens(totals.cached_tokens),
        tokens(totals.output_tokens),
        qualified(
            format!("${:.4}", totals.cost_usd),
            totals.calls_without_cost,
        ),
    ]
}
