//! Markdown files with front matter: agents and skills.

use std::{
    fs,
    path::{Path, PathBuf},
    sync::Arc,
};

use indexmap::IndexMap;

use crate::{
    Problem, Skill,
    document::{Node, Shape},
    reader::{Item, Reader},
};

/// An agent's file, as if it were an entry under `agents`.
pub(crate) struct AgentFile {
    pub name: String,
    pub node: Node,
    pub reader: Reader,
}

struct Document {
    /// The path from the configuration's folder.
    file: String,
    keys: Vec<(String, Node)>,
    body: String,
}

impl Document {
    fn read(path: &Path, folder: &Path) -> Result<Self, Problem> {
        let file = path
            .strip_prefix(folder)
            .unwrap_or(path)
            .display()
            .to_string();
        let problem = |cause: String, fix: &str| Problem::new(file.clone(), Some(1), cause, fix);
        let text = fs::read_to_string(path).map_err(|error| {
            problem(format!("cannot read the file: {error}"), "save it as UTF-8")
        })?;
        let lines: Vec<_> = text.trim_start_matches('\u{feff}').lines().collect();
        let mut rules = lines
            .iter()
            .enumerate()
            .filter(|(_, line)| !line.trim().is_empty());
        let opens = rules
            .next()
            .is_some_and(|(_, line)| line.trim_end() == "---");
        let fix = "start the file with `---`, then its keys as YAML, then `---` again";
        let (end, _) = rules
            .find(|(_, line)| opens && line.trim_end() == "---")
            .ok_or_else(|| problem("it has no front matter".to_owned(), fix))?;
        // The opening rule stays, as YAML's own marker, so that lines keep their numbers.
        let Shape::Map(keys) = Node::parse(&lines[..end].join("\n"), &file)?.shape else {
            return Err(problem("its front matter has no keys".to_owned(), fix));
        };
        Ok(Self {
            keys,
            body: lines[end + 1..].join("\n").trim().to_owned(),
            file,
        })
    }

    /// Removes a key, and returns its text.
    fn take(&mut self, key: &str) -> Option<String> {
        let (_, node) = self
            .keys
            .remove(self.keys.iter().position(|(name, _)| name == key)?);
        node.to_json().as_str().map(|text| text.trim().to_owned())
    }
}

/// The entries of a folder in the order of their names, without the hidden ones that editors and
/// systems leave.
fn entries(item: &Item<'_>, folder: &Path) -> Vec<PathBuf> {
    let Some(name) = item.str() else {
        return Vec::new();
    };
    let listing =
        fs::read_dir(folder.join(name)).and_then(|listing| listing.collect::<Result<Vec<_>, _>>());
    let listing = listing.map_err(|error| {
        item.reject(
            format!("cannot read `{name}`: {error}"),
            "give a folder's path from the configuration's own",
        )
    });
    let visible = listing
        .unwrap_or_default()
        .into_iter()
        .filter(|entry| !entry.file_name().to_string_lossy().starts_with('.'));
    let mut paths: Vec<_> = visible.map(|entry| entry.path()).collect();
    paths.sort();
    paths
}

fn stem(path: &Path) -> String {
    path.file_stem()
        .unwrap_or_default()
        .to_string_lossy()
        .into_owned()
}

pub(crate) fn read_agents(folders: &[Item<'_>], folder: &Path) -> Vec<AgentFile> {
    let is_agent = |path: &PathBuf| {
        path.extension()
            .is_some_and(|kind| kind.eq_ignore_ascii_case("md"))
            && !stem(path).eq_ignore_ascii_case("readme")
    };
    let read = |item: &Item<'_>, path: PathBuf| {
        let mut document = Document::read(&path, folder)
            .map_err(|problem| item.adopt(problem.into()))
            .ok()?;
        let name = document.take("name").unwrap_or_else(|| stem(&path));
        if !document.body.is_empty() {
            let before = document
                .take("instructions")
                .map(|text| text + "\n\n")
                .unwrap_or_default();
            document.keys.push((
                "instructions".to_owned(),
                Node {
                    line: 1,
                    shape: Shape::Scalar((before + &document.body).into()),
                },
            ));
        }
        Some(AgentFile {
            name,
            node: Node {
                line: 1,
                shape: Shape::Map(document.keys),
            },
            reader: Reader::new(document.file),
        })
    };
    folders
        .iter()
        .flat_map(|item| {
            entries(item, folder)
                .into_iter()
                .filter(is_agent)
                .filter_map(move |path| read(item, path))
        })
        .collect()
}

/// Other keys in a skill's front matter are for other programs, and are left alone.
pub(crate) fn read_skills(folders: &[Item<'_>], folder: &Path) -> IndexMap<String, Arc<Skill>> {
    let mut skills = IndexMap::new();
    for item in folders {
        for home in entries(item, folder)
            .into_iter()
            .filter(|home| home.join("SKILL.md").is_file())
        {
            let skill = Document::read(&home.join("SKILL.md"), folder).and_then(|mut document| {
                let name = document.take("name").unwrap_or_else(|| stem(&home));
                let description = document.take("description");
                let problem = |cause: &str, fix: &str| {
                    Problem::new(document.file.clone(), Some(1), cause, fix)
                };
                if skills.contains_key(&name) {
                    return Err(problem("another skill has this name", "rename one"));
                }
                let description = description.ok_or_else(|| {
                    problem(
                        "`description` is missing",
                        "add it; the model reads it to choose",
                    )
                })?;
                Ok(Skill::new(name, description, document.body, &home))
            });
            match skill {
                Ok(skill) => drop(skills.insert(skill.name.clone(), Arc::new(skill))),
                Err(problem) => item.adopt(problem.into()),
            }
        }
    }
    skills
}
