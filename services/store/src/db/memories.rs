//! The items of memory slots.

use prost::Message;
use retinue_model::{MemorySlot, Principal, wire};
use retinue_proto::{
    api::{self, DeleteMemoriesRequest, ListMemoriesRequest, MemoryScope},
    mesh::Memory,
    page, time,
};

use super::{
    Database, Error,
    Param::{Bytes, Int, Text},
    columns::named_row,
    rows::{Page, Params},
};

/// A search reads this many of a slot's newest items.
const SEARCHED_MEMORIES: i64 = 5000;

/// A new one is compared with this many. An older copy than that crowds out nothing.
const COMPARED_MEMORIES: i64 = 200;

/// Empty parts match anything.
struct Filter<'a> {
    principal: &'a str,
    slot: &'a str,
    scope: MemoryScope,
    session_id: &'a str,
    user: &'a str,
}

impl<'a> Filter<'a> {
    /// The tenant is `$1`.
    fn conditions(&self, params: &mut Params<'a>) -> String {
        let mut sql = "tenant = $1".to_owned();
        if let Some(principal) = params.bind_given(self.principal) {
            sql += &format!(" AND principal = {principal}");
        }
        if let Some(slot) = params.bind_given(self.slot) {
            sql += &format!(" AND slot = {slot}");
        }
        if let Some(prefix) = wire::owner_prefix(self.scope).map(|prefix| params.bind(prefix)) {
            sql += &format!(" AND owner LIKE {prefix} || '%'");
        }
        for (prefix, name) in [
            (wire::SESSION_OWNER_PREFIX, self.session_id),
            (wire::USER_OWNER_PREFIX, self.user),
        ] {
            if let Some(name) = params.bind_given(name) {
                sql += &format!(" AND owner = {} || {name}", params.bind(prefix));
            }
        }
        sql
    }
}

named_row! {
    struct MemoryRow {
        id: String,
        principal: String,
        owner: String,
        slot: String,
        created_at: i64,
        data: Vec<u8>,
    }
}

impl MemoryRow {
    fn describe(self) -> api::Memory {
        api::Memory {
            id: self.id,
            slot: self.slot,
            scope: wire::scope_of_owner(&self.owner).into(),
            principal: self.principal,
            session_id: wire::or_empty(wire::session_of_owner(&self.owner)),
            user: wire::or_empty(wire::user_of_owner(&self.owner)),
            text: Memory::decode(&*self.data).map_or(String::new(), |memory| memory.text),
            created_at: Some(time::timestamp(self.created_at)),
        }
    }
}

/// The tenant's own notes have an empty one.
fn principal_column(slot: &MemorySlot) -> &str {
    slot.owner.principal().map_or("", Principal::as_str)
}

/// What two notes must share to say the same thing.
fn gist(text: &str) -> String {
    let words: Vec<_> = text.split_whitespace().collect();
    words.join(" ").trim_end_matches('.').to_lowercase()
}

impl Database {
    /// A note takes the place of older ones that say the same, which would crowd out others.
    pub async fn remember(
        &self,
        slot: &MemorySlot,
        id: &str,
        memory: &Memory,
    ) -> Result<(), Error> {
        let sql = "
            INSERT INTO memories (id, tenant, principal, owner, slot, created_at, data)
            VALUES ($1, $2, $3, $4, $5, {now}, $6) ON CONFLICT DO NOTHING";
        let data = memory.encode_to_vec();
        let owner = wire::owner_column(&slot.owner);
        let params = [
            Text(id),
            Text(slot.tenant.as_str()),
            Text(principal_column(slot)),
            Text(&owner),
            Text(&slot.name),
            Bytes(&data),
        ];
        self.change::<()>(sql, &params).await?;

        let said = gist(&memory.text);
        let notes = self.newest_notes(slot, COMPARED_MEMORIES).await?;
        let mut same = notes.iter().filter(|(_, note)| gist(&note.text) == said);
        let Some((newest, _)) = same.next() else {
            return Ok(());
        };
        let statements = [
            "UPDATE memories SET first_at = (SELECT min(coalesce(first_at, created_at))
                 FROM memories WHERE id IN ($2, $3))
             WHERE tenant = $1 AND id = $3",
            "DELETE FROM memories WHERE tenant = $1 AND id = $2",
        ];
        for (older, _) in same {
            let params = [Text(slot.tenant.as_str()), Text(older), Text(newest)];
            self.change_together(&statements.map(str::to_owned), &params)
                .await?;
        }
        Ok(())
    }

    /// The newest `limit` items that contain each word of `query`.
    pub async fn recall(
        &self,
        slot: &MemorySlot,
        query: &str,
        limit: usize,
    ) -> Result<Vec<Memory>, Error> {
        let query = query.to_lowercase();
        let scanned = if query.trim().is_empty() {
            limit as i64
        } else {
            SEARCHED_MEMORIES
        };
        let matches = |memory: &Memory| {
            let text = memory.text.to_lowercase();
            query.split_whitespace().all(|word| text.contains(word))
        };
        let notes = self.newest_notes(slot, scanned).await?.into_iter();
        Ok(notes
            .map(|(_, note)| note)
            .filter(matches)
            .take(limit)
            .collect())
    }

    /// Each with its id, and the newest first. A damaged one is left out.
    async fn newest_notes(
        &self,
        slot: &MemorySlot,
        limit: i64,
    ) -> Result<Vec<(String, Memory)>, Error> {
        let sql = "
            SELECT id, data FROM memories WHERE tenant = $1 AND principal = $2 AND owner = $3
                AND slot = $4
            ORDER BY created_at DESC, id DESC LIMIT $5";
        let owner = wire::owner_column(&slot.owner);
        let params = [
            Text(slot.tenant.as_str()),
            Text(principal_column(slot)),
            Text(&owner),
            Text(&slot.name),
            Int(limit),
        ];
        let rows: Vec<(String, Vec<u8>)> = self.read(sql, &params).await?;
        let decode = |(id, data): (String, Vec<u8>)| Some((id, Memory::decode(&*data).ok()?));
        Ok(rows.into_iter().filter_map(decode).collect())
    }

    /// By principal and then by id. A page's key holds both. A damaged item is listed without its
    /// text.
    pub async fn memories(
        &self,
        tenant: &str,
        request: &ListMemoriesRequest,
    ) -> Result<Page<api::Memory>, Error> {
        let size = page::size(request.page_size);
        let (after_id, after_principal) = request.page_token.split_once(' ').unwrap_or(("", ""));
        let mut params = Params(vec![
            Text(tenant),
            Text(after_principal),
            Text(after_id),
            Int(size as i64 + 1),
        ]);
        let filter = Filter {
            principal: &request.principal,
            slot: &request.slot,
            scope: request.scope(),
            session_id: &request.session_id,
            user: &request.user,
        };
        let sql = format!(
            "SELECT id, principal, owner, slot, created_at, data FROM memories
             WHERE {} AND (principal, id) > ($2, $3) ORDER BY principal, id LIMIT $4",
            filter.conditions(&mut params)
        );
        let mut items: Vec<_> = self
            .read(&sql, &params.0)
            .await?
            .into_iter()
            .map(MemoryRow::describe)
            .collect();
        let more = page::cut(&mut items, size);
        let next = items
            .last()
            .filter(|_| more)
            .map(|last| format!("{} {}", last.id, last.principal));
        Ok(Page { items, next })
    }

    /// Returns how many there were.
    pub async fn erase_memories(
        &self,
        tenant: &str,
        request: &DeleteMemoriesRequest,
    ) -> Result<usize, Error> {
        let mut params = Params(vec![Text(tenant)]);
        let filter = Filter {
            principal: &request.principal,
            slot: &request.slot,
            scope: request.scope(),
            session_id: &request.session_id,
            user: &request.user,
        };
        let mut sql = format!(
            "DELETE FROM memories WHERE {}",
            filter.conditions(&mut params)
        );
        if let Some(id) = params.bind_given(&request.id) {
            sql += &format!(" AND id = {id}");
        }
        let deleted = self
            .change::<(i64,)>(&(sql + " RETURNING created_at"), &params.0)
            .await?
            .len();
        if deleted > 0 {
            self.scrub().await;
        }
        Ok(deleted)
    }
}
