//! Pages of usage. A page's token says where the next begins.

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use retinue_model::{Code, Failure};
use retinue_proto::{
    api::{GetUsageRequest, GetUsageResponse, UsageDimension, UsageOrder, UsageRow},
    page,
};
use serde_json::json;

use crate::{Shared, db::PageStart};

impl Shared {
    pub async fn sum_usage(&self, filter: GetUsageRequest) -> Result<GetUsageResponse, Failure> {
        let _place = self.summing.acquire().await;
        let group_by: Vec<_> = filter.group_by().collect();
        let mut page = GetUsageResponse::default();
        let mut start = PageStart::default();
        if filter.page_token.is_empty() {
            let mut total = self.db.sum_usage(&filter, &[], &start, 1).await?;
            page.total = total.pop().and_then(|row| row.totals);
        } else {
            start = start_of(&filter).ok_or_else(|| {
                Code::InvalidArgument.because("`page_token` must be as the same request gave it")
            })?;
        }
        if group_by.is_empty() {
            return Ok(page);
        }
        let size = page::size(filter.page_size);
        page.rows = self
            .db
            .sum_usage(&filter, &group_by, &start, size + 1)
            .await?;
        if page::cut(&mut page.rows, size)
            && let Some(last) = page.rows.last()
        {
            page.next_page_token = match filter.order() {
                UsageOrder::Unspecified => token_after(last, &group_by),
                _ => (start.skip as usize + page.rows.len()).to_string(),
            };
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

fn start_of(filter: &GetUsageRequest) -> Option<PageStart> {
    if filter.order() != UsageOrder::Unspecified {
        return Some(PageStart {
            after: Vec::new(),
            skip: filter.page_token.parse().ok()?,
        });
    }
    let json = BASE64_URL_SAFE_NO_PAD.decode(&filter.page_token).ok()?;
    let after: Vec<String> = serde_json::from_slice(&json).ok()?;
    let is_usable = after.len() == filter.group_by.len() && !after.concat().contains('\0');
    is_usable.then_some(PageStart { after, skip: 0 })
}
