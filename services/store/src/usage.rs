//! Pages of usage. A page's token holds the values of its last group.

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use retinue_model::{Code, Failure};
use retinue_proto::{
    api::{GetUsageRequest, GetUsageResponse, UsageDimension, UsageRow},
    page,
};
use serde_json::json;

use crate::Shared;

impl Shared {
    pub async fn sum_usage(&self, filter: GetUsageRequest) -> Result<GetUsageResponse, Failure> {
        let group_by: Vec<_> = filter.group_by().collect();
        let mut page = GetUsageResponse::default();
        let mut after = Vec::new();
        if filter.page_token.is_empty() {
            let mut total = self.db.sum_usage(&filter, &[], &[], 1).await?;
            page.total = total.pop().and_then(|row| row.totals);
        } else {
            after = values_in(&filter.page_token, group_by.len()).ok_or_else(|| {
                Code::InvalidArgument.because("`page_token` must be as the same request gave it")
            })?;
        }
        if group_by.is_empty() {
            return Ok(page);
        }
        let size = page::size(filter.page_size);
        page.rows = self
            .db
            .sum_usage(&filter, &group_by, &after, size + 1)
            .await?;
        if page::cut(&mut page.rows, size)
            && let Some(last) = page.rows.last()
        {
            page.next_page_token = token_after(last, &group_by);
        }
        Ok(page)
    }
}

fn token_after(row: &UsageRow, group_by: &[UsageDimension]) -> String {
    let values: Vec<_> = group_by
        .iter()
        .map(|dimension| row.value(*dimension))
        .collect();
    BASE64_URL_SAFE_NO_PAD.encode(json!(values).to_string())
}

fn values_in(token: &str, count: usize) -> Option<Vec<String>> {
    let json = BASE64_URL_SAFE_NO_PAD.decode(token).ok()?;
    let values: Vec<String> = serde_json::from_slice(&json).ok()?;
    let is_usable = values.len() == count && !values.concat().contains('\0');
    is_usable.then_some(values)
}
