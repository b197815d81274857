//! A request's body, in which files are encoded only as they are sent.
//!
//! The JSON has a stand-in for each. So however many tasks send a file, a process holds it once.

use std::{collections::HashMap, convert::Infallible, sync::LazyLock};

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use memchr::{memchr, memmem};
use retinue_mesh::web;
use retinue_model::FileId;

/// A multiple of three, so that base64 needs no padding before the end.
const PIECE_BYTES: usize = 3 << 16;

/// It never leaves the process, so no text in a conversation can have it.
static MARK: LazyLock<String> = LazyLock::new(|| format!("{:032x}", fastrand::u128(..)));

enum Piece {
    Json(Bytes),
    File(Bytes),
}

/// It must end a JSON string.
pub(crate) fn stand_in_for(id: &FileId) -> String {
    format!("{}{id}", *MARK)
}

pub(crate) fn attach(
    request: web::Request,
    json: Vec<u8>,
    media: &HashMap<FileId, Bytes>,
) -> web::Request {
    if media.is_empty() {
        return request.body(json);
    }
    let pieces = pieces(json.into(), media);
    let length: usize = pieces.iter().map(Piece::length).sum();
    let encoded = pieces
        .into_iter()
        .map(|piece| Ok::<_, Infallible>(piece.encode()));
    request
        .header("content-length", length.to_string())
        .body(reqwest::Body::wrap_stream(futures::stream::iter(encoded)))
}

fn pieces(mut json: Bytes, media: &HashMap<FileId, Bytes>) -> Vec<Piece> {
    let mut pieces = Vec::new();
    while let Some(start) = memmem::find(&json, MARK.as_bytes()) {
        pieces.push(Piece::Json(json.split_to(start)));
        let stand_in = json.split_to(memchr(b'"', &json).unwrap_or(json.len()));
        if let Some(data) = media.get(&*String::from_utf8_lossy(&stand_in[MARK.len()..])) {
            let chunks = data.chunks(PIECE_BYTES);
            pieces.extend(chunks.map(|chunk| Piece::File(data.slice_ref(chunk))));
        }
    }
    pieces.push(Piece::Json(json));
    pieces
}

impl Piece {
    fn length(&self) -> usize {
        match self {
            Self::Json(json) => json.len(),
            Self::File(data) => data.len().div_ceil(3) * 4,
        }
    }

    fn encode(self) -> Bytes {
        match self {
            Self::Json(json) => json,
            Self::File(data) => BASE64_STANDARD.encode(data).into(),
        }
    }
}
