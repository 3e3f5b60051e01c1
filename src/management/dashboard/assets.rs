//! Static assets: the style sheet, the script and the icon.
//!
//! Their URLs consist only of a query, such as `?asset=style.css&v=…`, so the form at `/` can load
//! them on a port, or behind a proxy, that does not serve `/admin`.

use std::sync::LazyLock;

use xxhash_rust::xxh3::xxh3_64;

use crate::server::message::{Request, Response};

pub(super) const STYLE_SHEET: &str = include_str!("assets/style.css");

#[rustfmt::skip]
const ASSETS: [(&str, &str, &str); 3] = [
    ("style.css", "text/css; charset=utf-8", STYLE_SHEET),
    ("script.js", "text/javascript; charset=utf-8", include_str!("assets/script.js")),
    ("icon.svg", "image/svg+xml", include_str!("assets/icon.svg")),
];

pub(super) static ASSET_VERSION: LazyLock<String> = LazyLock::new(|| {
    let contents = ASSETS.map(|(.., content)| content).concat();
    format!("{:x}", xxh3_64(contents.as_bytes()))
});

pub(super) fn serve_asset(request: &Request) -> Option<Response> {
    let (name, version) = request.query?.strip_prefix("asset=")?.split_once("&v=")?;
    let (_, media_type, content) = ASSETS.into_iter().find(|asset| asset.0 == name)?;
    // During a rolling upgrade, a page from another version may request its assets from this node.
    let cache_control = match version == *ASSET_VERSION {
        true => "max-age=31536000, immutable",
        false => "no-store",
    };
    let response = Response::new(200).header("Cache-Control", cache_control);
    Some(response.body(media_type, content.as_bytes()))
}
