//! Files for tests to send, and ways to get them back.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use super::{Scenario, items, text};

/// As much of one as tells its kind.
pub fn pdf(words: &str) -> Vec<u8> {
    [b"%PDF-1.7\n%\xe2\xe3\n", words.as_bytes()].concat()
}

pub fn picture(words: &str) -> Vec<u8> {
    [b"\x89PNG\r\n\x1a\n", words.as_bytes()].concat()
}

pub fn base64(data: impl AsRef<[u8]>) -> String {
    BASE64_STANDARD.encode(data)
}

pub fn inline(name: &str, data: impl AsRef<[u8]>) -> Value {
    json!({ "name": name, "data": base64(data) })
}

impl Scenario {
    /// The status and the body of a GET.
    pub async fn download(&mut self, path: &str) -> (u16, Vec<u8>) {
        let request = self.request(reqwest::Method::GET, path).await;
        let response = request.send().await.unwrap();
        (
            response.status().as_u16(),
            response.bytes().await.unwrap().into(),
        )
    }

    pub async fn files_of(&mut self, run: &Value) -> Vec<Value> {
        let mut filter = json!({ "runId": run["id"], "pageSize": 2 });
        let mut files = Vec::new();
        loop {
            let page = self.rpc("FileService/ListFiles", filter.clone()).await;
            files.extend_from_slice(items(&page["files"]));
            if page["nextPageToken"].is_null() {
                return files;
            }
            filter["pageToken"] = page["nextPageToken"].clone();
        }
    }

    /// The text of each file in the workspace as a run has left it, by path.
    pub async fn workspace(&mut self, run: &Value) -> Value {
        let mut texts = json!({});
        for file in self.files_of(run).await {
            if let Some(path) = file["path"].as_str() {
                let route = format!("/runs/{}/workspace/{path}", text(&run["id"]));
                let (status, data) = self.download(&route).await;
                assert_eq!(status, 200);
                texts[path] = String::from_utf8_lossy(&data).into();
            }
        }
        texts
    }
}
