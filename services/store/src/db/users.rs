//! Finding what is stored under a user's name.

use retinue_model::RunContext;
use retinue_proto::mesh::Destination;

use super::{
    Database, Error,
    Param::{Int, Text},
};

/// Names one user. Each principal has its own.
#[derive(Clone, Copy)]
pub(crate) struct UserKey<'a> {
    pub tenant: &'a str,
    pub owner: &'a str,
    pub name: &'a str,
}

impl<'a> UserKey<'a> {
    pub fn of(run: &'a RunContext) -> Option<Self> {
        Some(Self {
            tenant: run.caller.tenant.as_str(),
            owner: run.caller.principal.as_str(),
            name: run.user.as_ref()?.as_str(),
        })
    }

    /// As `deliveries.user_key` has it. Only the name can hold a space.
    pub(super) fn column(self) -> String {
        format!("{} {} {}", self.tenant, self.owner, self.name)
    }
}

impl Database {
    pub async fn count_runs_of(&self, user: UserKey<'_>) -> Result<i64, Error> {
        let sql =
            "SELECT count(*) FROM runs WHERE tenant = $1 AND end_user = $2 AND owner || '' = $3";
        self.read_number(sql, &[user.tenant, user.name, user.owner].map(Text))
            .await
    }

    /// Has nothing more of a user's traces go out. Were their rows deleted while their runs go on,
    /// the next commit would begin each trace again.
    pub async fn silence_deliveries_of(&self, user: UserKey<'_>) -> Result<(), Error> {
        let in_order = "SELECT id FROM deliveries WHERE user_key = $1 ORDER BY id {for_update}";
        let statements = [
            format!(
                "UPDATE deliveries SET sent_event = $2, shown_event = $2 WHERE id IN ({in_order})"
            ),
            format!(
                "DELETE FROM deliveries WHERE user_key = $1 AND destination = {}",
                Destination::Webhook as i32
            ),
        ];
        self.change_together(&statements, &[Text(&user.column()), Int(u32::MAX.into())])
            .await
    }

    /// Gives up on the webhooks and traces of a user's runs, deleted or not.
    pub async fn drop_deliveries_of(&self, user: UserKey<'_>) -> Result<(), Error> {
        let sql = "DELETE FROM deliveries WHERE id IN (
            SELECT id FROM deliveries WHERE user_key = $1 ORDER BY id {for_update})";
        self.change::<()>(sql, &[Text(&user.column())])
            .await
            .map(drop)
    }
}
