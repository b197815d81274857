//! An agent's settings, as far as they apply to the model that is being asked.

use retinue_config::{LocalAgent, Reasoning, ToolChoice};
use serde_json::{Map, Value};

use crate::{concessions::Concession, wire::Request};

impl<'a> Request<'a> {
    pub fn agent(&self) -> Option<&'a LocalAgent> {
        self.prompt.agent.local()
    }

    /// What is written in a provider's own form would only break a fallback that speaks another.
    fn takes_verbatim(&self) -> bool {
        self.agent()
            .and_then(|agent| agent.models.first())
            .is_some_and(|own| own.provider.name == self.model.provider.name)
    }

    pub fn concedes(&self, concession: Concession) -> bool {
        self.concessions.has(concession)
    }

    pub fn temperature(&self) -> Option<f64> {
        let temperature = self.agent()?.temperature;
        temperature.filter(|_| !self.concedes(Concession::NoTemperature))
    }

    pub fn output_cap(&self) -> Option<u32> {
        let cap = self.prompt.max_output_tokens;
        cap.filter(|_| !self.concedes(Concession::NoOutputCap))
    }

    /// What asks a provider to cache, unless it refuses that.
    pub fn cache_hint<T>(&self, hint: T) -> Option<T> {
        (!self.concedes(Concession::NoCacheHints)).then_some(hint)
    }

    pub fn tool_choice(&self) -> &'a ToolChoice {
        if self.prompt.tools.is_empty() || self.concedes(Concession::NoToolChoice) {
            return &ToolChoice::Auto;
        }
        &self.prompt.tool_choice
    }

    /// Call it last, since what an operator wrote wins over all else.
    pub fn add_model_options(&self, body: &mut Map<String, Value>) {
        const ABOUT_TOOLS: [&str; 2] = ["parallel_tool_calls", "max_tool_calls"];
        const ABOUT_ANSWERS: [&str; 8] = [
            "response_format",
            "text",
            "output_config",
            "stop",
            "stop_sequences",
            "max_tokens",
            "max_completion_tokens",
            "max_output_tokens",
        ];
        let Some(agent) = self.agent().filter(|_| self.takes_verbatim()) else {
            return;
        };
        let applies = |(key, _): &(&String, &Value)| match key.as_str() {
            key if ABOUT_TOOLS.contains(&key) => !self.prompt.tools.is_empty(),
            key if ABOUT_ANSWERS.contains(&key) => !self.prompt.is_for_summary,
            _ => true,
        };
        merge(body, agent.model_options.iter().filter(applies));
    }

    pub fn reasoning(&self) -> Option<&'a Reasoning> {
        if self.concedes(Concession::NoReasoning) {
            return None;
        }
        self.agent()?
            .reasoning
            .as_ref()
            .filter(|reasoning| matches!(reasoning, Reasoning::Effort(_)) || self.takes_verbatim())
    }

    /// `web_search` is this format's form of the one hosted tool that can be given by name.
    pub fn hosted_tools(&self, web_search: Value) -> Vec<Value> {
        let form = |tool: &Value| {
            if tool.is_string() {
                Some(web_search.clone())
            } else {
                self.takes_verbatim().then(|| tool.clone())
            }
        };
        self.prompt.hosted_tools.iter().filter_map(form).collect()
    }

    /// The output schema, if the provider can be asked to hold the model to it. It is checked here
    /// either way.
    pub fn output_schema(&self) -> Option<Value> {
        let schema: Value = serde_json::from_str(self.prompt.output.as_ref()?.json().get()).ok()?;
        (self.api.structured_output
            && !self.concedes(Concession::NoOutputSchema)
            && schema["type"] == "object"
            && schema["properties"].is_object())
        .then_some(schema)
    }

    pub fn is_at(&self, domain: &str) -> bool {
        self.api.base_url.host_str().is_some_and(|host| {
            host.strip_suffix(domain)
                .is_some_and(|rest| rest.is_empty() || rest.ends_with('.'))
        })
    }
}

/// An object without its nulls: providers tell an absent option from a null one.
pub(crate) fn without_nulls(object: Value) -> Map<String, Value> {
    let Value::Object(mut keys) = object else {
        return Map::new();
    };
    keys.retain(|_, value| !value.is_null());
    keys
}

/// Objects are merged key by key, and a null removes its key.
fn merge<'a>(
    target: &mut Map<String, Value>,
    patch: impl Iterator<Item = (&'a String, &'a Value)>,
) {
    for (key, value) in patch {
        match (target.get_mut(key), value) {
            (Some(Value::Object(inner)), Value::Object(patch)) => merge(inner, patch.iter()),
            (_, Value::Null) => {
                target.remove(key);
            }
            _ => {
                target.insert(key.clone(), value.clone());
            }
        }
    }
}
