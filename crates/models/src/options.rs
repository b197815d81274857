//! An agent's settings, as far as they apply to the model that is being asked.

use retinue_config::{LocalAgent, Reasoning};
use serde_json::{Map, Value};

use crate::wire::Request;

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

    pub fn reasoning(&self) -> Option<&'a Reasoning> {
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
