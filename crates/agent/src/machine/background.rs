//! Tasks that work while their parent goes on, and the tools that ask after them.

use indexmap::IndexSet;
use retinue_proto::{Code, api::TaskStatus, mesh::CallResult, time::Millis};
use serde_json::{Value, json};

use super::{
    Halt, Machine,
    calls::{Checked, Progress},
};
use crate::{
    Delegation,
    results::{self, Refusal},
};

impl Machine {
    /// What a `task` call answers at once when its task runs in the background.
    pub(super) fn background_receipt(&mut self, task_id: &str) -> Result<String, Halt> {
        let task = self.task(task_id)?.clone();
        let status = self.statuses(&[task])?.swap_remove(0);
        Ok(
            json!({ "taskId": task_id, "status": status["status"], "agent": status["agent"] })
                .to_string(),
        )
    }

    pub(super) fn report_status(&mut self, checked: &Checked<'_>) -> Progress {
        let tasks = match checked.text("taskId") {
            Some(task_id) => vec![self.task(task_id)?],
            None => self.background_tasks().collect(),
        };
        let ids: Vec<_> = tasks
            .iter()
            .map(|task| task.spawned.task_id.clone())
            .collect();
        let tasks = self.screened_tasks(&ids)?;
        checked.answer(json!({ "tasks": self.statuses(&tasks)? }))
    }

    pub(super) fn await_tasks(&mut self, checked: &Checked<'_>) -> Progress {
        let listed = checked.arguments.value["taskIds"]
            .as_array()
            .filter(|ids| !ids.is_empty());
        let ids: IndexSet<_> = listed
            .into_iter()
            .flatten()
            .filter_map(Value::as_str)
            .chain(checked.text("taskId"))
            .collect();
        let ids = Vec::from_iter(ids);
        if ids.is_empty() {
            return Err(Code::ToolArgumentsInvalid
                .because("Give taskId or taskIds.")
                .into());
        }
        let tasks = ids
            .iter()
            .map(|id| self.task(id))
            .collect::<Result<Vec<_>, Refusal>>()?;
        let unfinished = tasks.iter().filter(|task| task.ended.is_none());
        let unfinished: Vec<_> = unfinished
            .map(|task| task.spawned.call_id.clone())
            .collect();
        let timeout = checked.arguments.value["timeoutMs"].as_f64();
        let deadline =
            timeout.map(|timeout| checked.call.opened_at.saturating_add(timeout as Millis));
        if !unfinished.is_empty() && deadline.is_none_or(|deadline| self.now < deadline) {
            self.wait.calls.extend(unfinished);
            self.wait.wake_at = self.wait.wake_at.into_iter().chain(deadline).min();
            return Err(Halt::Wait);
        }

        let tasks = self.screened_tasks(&ids)?;
        let mut statuses = self.statuses(&tasks)?;
        self.add_answers(&tasks, &mut statuses);
        for status in statuses
            .iter_mut()
            .filter(|status| status["status"] == "running" || status["status"] == "queued")
        {
            status["status"] = "timeout".into();
        }
        let content = if listed.is_some() {
            json!({ "tasks": statuses })
        } else {
            statuses.swap_remove(0)
        };
        Ok(CallResult {
            capped: true,
            ..checked.answer(content)?
        })
    }

    /// Each answer is cut by itself, so that the JSON around them and every footer stay whole.
    fn add_answers(&self, tasks: &[Delegation], statuses: &mut [Value]) {
        let Some(agent) = self.team.local(&self.log.turn.agent) else {
            return;
        };
        let answer = |task: &Delegation| {
            Some(task.answer(task.outcome().filter(|_| task.failure().is_none())?))
        };
        let answers: Vec<_> = tasks.iter().map(answer).collect();
        // Sizes are as JSON, with its escapes, since that is what the step's cap will count.
        let sizes = answers
            .iter()
            .flatten()
            .map(|(text, _)| json!(text).to_string().chars().count());
        let sizes: Vec<_> = sizes.collect();
        let frame = json!(statuses).to_string().len() + 16 * (tasks.len() + 1);
        // The step's cap never cuts a result below an even share of it.
        let even_share = agent.max_step_result_chars as usize
            / self
                .log
                .turn
                .step
                .as_ref()
                .map_or(1, |step| step.calls.len().max(1));
        let share = results::fair_share(sizes.clone(), even_share.saturating_sub(frame));
        let answered = statuses
            .iter_mut()
            .zip(answers)
            .filter_map(|(status, answer)| Some((status, answer?)));
        for ((status, (text, footer_bytes)), size) in answered.zip(sizes) {
            let unescaped_share = share.saturating_mul(text.chars().count()) / size;
            status["result"] = results::cut(
                &text,
                footer_bytes,
                unescaped_share.min(agent.max_result_chars as usize),
            )
            .into();
        }
    }

    pub(super) fn cancel_task(&mut self, checked: &Checked<'_>) -> Progress {
        let task = self.task(checked.text("taskId").unwrap_or_default())?;
        if task.ended.is_some() {
            let task = self.screened_task(&task.spawned.task_id.clone())?;
            return checked.answer(self.status(&task).unwrap_or_default());
        }
        let call_id = task.spawned.call_id.clone();
        self.send_cancel(&call_id);
        self.wait.calls.push(call_id);
        self.wait.eager = true;
        Err(Halt::Wait)
    }

    pub(super) fn send_cancel(&mut self, call_id: &str) {
        if self.cancels_sent.insert(call_id.to_owned()) {
            self.draft.cancels.push(call_id.to_owned());
            self.must_commit = true;
        }
    }

    /// The tasks that this turn ran in the background.
    pub(super) fn background_tasks(&self) -> impl Iterator<Item = &Delegation> {
        self.log
            .turn
            .background
            .iter()
            .filter_map(|task_id| self.log.tasks.get(task_id))
    }

    /// All are screened at once, and not each after the one before.
    fn screened_tasks(&mut self, ids: &[impl AsRef<str>]) -> Result<Vec<Delegation>, Halt> {
        let screened: Vec<_> = ids
            .iter()
            .map(|id| self.screened_task(id.as_ref()))
            .collect();
        screened.into_iter().collect()
    }

    /// Describes tasks, or else asks the store, which alone knows how unfinished ones stand.
    fn statuses(&mut self, tasks: &[Delegation]) -> Result<Vec<Value>, Halt> {
        let statuses: Option<_> = tasks.iter().map(|task| self.status(task)).collect();
        if statuses.is_none() {
            (self.draft.report_children, self.must_commit) = (true, true);
        }
        statuses.ok_or(Halt::Wait)
    }

    fn status(&self, task: &Delegation) -> Option<Value> {
        let known = task.describe(self.now);
        let mut status = json!({
            "taskId": known.task_id,
            "agent": known.agent,
            "status": known.status().word(),
            "elapsedMs": known.elapsed_ms,
        });
        if let Some(error) = known.error {
            status["error"] = error.message.into();
        }
        if task.ended.is_none() {
            let report = self.report.as_ref()?.get(task.call_id())?;
            status["status"] = report.status().word().into();
            if report.status() == TaskStatus::AwaitingApproval {
                status["approvalId"] = report.approval_id.as_str().into();
                status["toolName"] = report.tool_name.as_str().into();
            }
        }
        Some(status)
    }
}
