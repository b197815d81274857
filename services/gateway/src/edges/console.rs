//! The web console's files. They hold no data, so they need no credential; the pages call the
//! public API.

use axum::{
    extract::Path,
    response::{IntoResponse, Redirect, Response},
    routing::get,
};
use http::header::{
    CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, REFERRER_POLICY, X_CONTENT_TYPE_OPTIONS,
};
use include_dir::{Dir, include_dir};
use retinue_proto::Code;

use super::{Router, json};

static FILES: Dir<'_> = include_dir!("$CARGO_MANIFEST_DIR/console");

const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; \
    connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
    require-trusted-types-for 'script'; trusted-types 'none'";

pub(crate) fn routes() -> Router {
    let to_console = get(Redirect::temporary("console/"));
    Router::new()
        .route("/", to_console.clone())
        .route("/console", to_console)
        .route("/console/", get(async || respond("index.html")))
        .route(
            "/console/{*name}",
            get(async |Path(name): Path<String>| respond(&name)),
        )
}

fn respond(name: &str) -> Response {
    page(name).unwrap_or_else(|| {
        json::refusal(&Code::RouteNotFound.because("the console has no such file"))
    })
}

fn page(name: &str) -> Option<Response> {
    let kind = match name.rsplit_once('.')?.1 {
        "html" => "text/html; charset=utf-8",
        "js" => "text/javascript; charset=utf-8",
        "css" => "text/css; charset=utf-8",
        "svg" => "image/svg+xml",
        _ => return None,
    };
    let headers = [
        (CONTENT_TYPE, kind),
        (CONTENT_SECURITY_POLICY, POLICY),
        (X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (REFERRER_POLICY, "no-referrer"),
        (CACHE_CONTROL, "no-cache"),
    ];
    Some((headers, FILES.get_file(name)?.contents()).into_response())
}
