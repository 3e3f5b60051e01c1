//! Matches a request against a route table, for the API and the dashboard.
//!
//! One trailing slash is ignored, and `HEAD` matches `GET`. A path pattern has at most one `{name}`
//! segment, and may end with `/{path}`, which matches all remaining segments. The method selects among
//! matching patterns, so `POST /api/v1/urls/batch` does not hide the link whose code is `batch`.

use percent_encoding::percent_decode_str;

use crate::server::message::{Method, Request};

/// The percent-decoded values of a route's path parameters, each empty if the route lacks it.
pub(super) struct PathParams {
    pub name: String,
    pub trailing_path: String,
}

/// Returns the first matching route and its path parameters, or else the methods that the path
/// allows, which are none for an unknown path.
pub(super) fn find_route<'a, Route>(
    routes: &'a [Route],
    get_method_and_pattern: fn(&Route) -> (Method, &str),
    request: &Request,
) -> Result<(&'a Route, PathParams), Vec<Method>> {
    let path = (request
        .path
        .strip_suffix('/')
        .filter(|path| !path.is_empty()))
    .unwrap_or(request.path);
    let mut candidates = Vec::new();
    for route in routes {
        let (method, pattern) = get_method_and_pattern(route);
        let Some((name, trailing_path)) = match_path(pattern, path) else {
            continue;
        };
        if method == request.method || (method, request.method) == (Method::Get, Method::Head) {
            let [name, trailing_path] = [name, trailing_path]
                .map(|value| percent_decode_str(value).decode_utf8_lossy().into());
            return Ok((
                route,
                PathParams {
                    name,
                    trailing_path,
                },
            ));
        }
        candidates.push((method, name.is_empty()));
    }
    // As in OpenAPI, a static path takes precedence over a templated path that also matches.
    if candidates.iter().any(|&(_, is_static)| is_static) {
        candidates.retain(|&(_, is_static)| is_static);
    }
    let mut methods: Vec<_> = candidates.into_iter().map(|(method, _)| method).collect();
    methods.extend(methods.contains(&Method::Get).then_some(Method::Head));
    Err(methods)
}

/// Returns the values of `{name}` and `{path}`. Each is empty only if `pattern` lacks it.
fn match_path<'a>(pattern: &str, path: &'a str) -> Option<(&'a str, &'a str)> {
    let Some((prefix, remainder)) = pattern.split_once('{') else {
        return (path == pattern).then_some(("", ""));
    };
    let pattern_suffix = remainder.split_once('}')?.1;
    let path = path.strip_prefix(prefix)?;
    let (name, suffix) = path.split_at(path.find('/').unwrap_or(path.len()));
    let trailing_path = match pattern_suffix.strip_suffix("{path}") {
        Some(infix) => suffix.strip_prefix(infix).filter(|path| !path.is_empty())?,
        None => (suffix == pattern_suffix).then_some("")?,
    };
    (!name.is_empty()).then_some((name, trailing_path))
}
