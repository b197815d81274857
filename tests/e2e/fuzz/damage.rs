//! Seeded ways to damage JSON, text and event streams.

use crate::support::*;

pub struct Damage(fastrand::Rng);

/// Runs a property, which says whether its input was accepted. Both must happen, or the damage is
/// too much or too little.
pub async fn each_case(mut property: impl AsyncFnMut(&mut Damage) -> bool) {
    let seed = setting("FUZZ_SEED").unwrap_or_else(|| fastrand::u64(..));
    let cases = setting("FUZZ_CASES").unwrap_or(400);
    eprintln!("FUZZ_SEED={seed}");
    let mut damage = Damage(fastrand::Rng::with_seed(seed));
    let mut accepted = 0;
    for _ in 0..cases {
        accepted += u64::from(property(&mut damage).await);
    }
    eprintln!("{accepted} of {cases} accepted");
    assert!(0 < accepted && accepted < cases);
}

fn nodes(value: &Value) -> Vec<&Value> {
    let children = items(value).iter().chain(
        value
            .as_object()
            .into_iter()
            .flat_map(|object| object.values()),
    );
    children.flat_map(nodes).chain([value]).collect()
}

impl Damage {
    pub fn below(&mut self, bound: usize) -> usize {
        self.0.usize(..bound)
    }

    /// Replaces one part by an awkward value, or by a part of `donor`.
    fn json(&mut self, value: &mut Value, donor: &Value) {
        let children: Vec<_> = match value {
            Value::Array(items) => items.iter_mut().collect(),
            Value::Object(object) => object.values_mut().collect(),
            _ => Vec::new(),
        };
        if let Some(child) = self.0.choice(children).filter(|_| self.below(8) > 0) {
            return self.json(child, donor);
        }
        let awkward = json!([
            null,
            true,
            -1,
            0,
            1e308,
            u64::MAX,
            i64::MIN,
            0.5,
            "",
            " ",
            "\u{0}",
            "{",
            "é",
            [],
            {},
            [[]],
            [null]
        ]);
        let source = if self.0.bool() { &awkward } else { donor };
        *value = self.0.choice(nodes(source)).unwrap().clone();
    }

    fn sequence<T: Clone>(&mut self, items: &mut Vec<T>) {
        let Some(last) = items.len().checked_sub(1) else {
            return;
        };
        let here = self.0.usize(..=last);
        let there = self.0.usize(..=last);
        match self.below(7) {
            0 | 1 => drop(items.remove(here)),
            2 | 3 => items.insert(there, items[here].clone()),
            4 | 5 => items.swap(here, there),
            _ => items.truncate(here),
        }
    }

    fn letters(&mut self, text: &str) -> String {
        let mut letters: Vec<_> = text.chars().collect();
        match self
            .0
            .choice(
                "\0\t\r\n\"'\\%{[&*:-#|\u{feff}é😀"
                    .chars()
                    .collect::<Vec<_>>(),
            )
            .filter(|_| self.0.bool())
        {
            Some(awkward) => letters.insert(self.0.usize(..=letters.len()), awkward),
            None => self.sequence(&mut letters),
        }
        letters.into_iter().collect()
    }

    /// Text that is JSON mostly stays JSON, so that the damage gets past the syntax.
    pub fn text(&mut self, text: &str) -> String {
        (0..=self.below(3)).fold(text.to_owned(), |text, _| {
            match serde_json::from_str::<Value>(&text) {
                Ok(mut value) if self.below(5) > 0 => {
                    let donor = value.clone();
                    self.json(&mut value, &donor);
                    value.to_string()
                }
                _ => self.letters(&text),
            }
        })
    }

    pub fn stream(&mut self, valid: &Answer) -> Answer {
        let data = |part: &String| {
            serde_json::from_str(&part["data: ".len()..]).unwrap_or(json!("[DONE]"))
        };
        let mut events: Vec<Value> = valid.parts.iter().map(data).collect();
        let donor = json!(events);
        for _ in 0..=self.below(4) {
            match self.0.choice(&mut events).filter(|_| self.below(3) > 0) {
                Some(event) => self.json(event, &donor),
                None => self.sequence(&mut events),
            }
        }
        let mut answer = Answer::events(events);
        if self.below(5) == 0 {
            answer.parts = vec![self.letters(&answer.parts.concat())];
        }
        answer
    }
}
