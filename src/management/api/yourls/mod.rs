//! `/yourls-api.php`: the API of YOURLS, as an adapter over the link service.
//!
//! The API key is a request parameter, so the parameters are never logged or echoed.

mod actions;
mod reply;

use bytes::Bytes;

use self::actions::{Action, ActionRequest};
use self::reply::{Format, Reply};
use super::{Api, AppState};
use crate::auth::{AuthError, Principal};
use crate::management::form::Form;
use crate::management::{QueueKey, TooManyRequests};
use crate::metrics::ResponseSource;
use crate::server::message::{Method, Problem, Request, Response};
use crate::server::{Handled, RequestContext, WakeupBatch};

impl Api {
    pub(super) fn handle_yourls_request<Completion>(
        &self,
        request: &Request,
        context: RequestContext<Completion>,
    ) -> Handled {
        let grant = self.get_cors_policy().check_request(request);
        let (action, format, principal, params) = match parse_request(&self.pools.state, request) {
            Ok(parsed) => parsed,
            Err(response) => {
                return context.write_response(ResponseSource::Api, &grant.add_headers(response));
            }
        };
        let (pools, client_ip) = (&self.pools.shared_pools, context.client_ip(request));
        let timeout = pools.get_timeout(action.pool_kind);
        let (responder, handled) = context.defer_response(ResponseSource::Api, timeout);
        let responder = grant.wrap_responder(responder);
        let queue_key = QueueKey::new(&principal, client_ip);
        let run_action = move |admission: Result<&AppState, TooManyRequests>| {
            let services = admission?.services.get().ok_or(AuthError::Starting)?;
            (action.handler)(&ActionRequest {
                services,
                principal,
                client_ip,
                params,
            })
        };
        pools.try_submit(action.pool_kind, queue_key, move |admission| {
            if !responder.is_expired() {
                let (Ok(reply) | Err(reply)) = run_action(admission);
                responder.send_response(reply.into_response(format), &mut WakeupBatch::default());
            }
        });
        handled
    }
}

fn parse_request(
    state: &AppState,
    request: &Request,
) -> Result<(&'static Action, Format, Principal, Form), Response> {
    if !state.manages_links {
        return Err(Response::problem(404, "this node serves only redirects"));
    }
    if !matches!(request.method, Method::Get | Method::Post) {
        return Err(
            Response::problem(405, "this route takes GET, POST").header("Allow", "GET, POST")
        );
    }
    let params = parse_params(request)?;
    let format = Format::parse(params.find("format"))?;
    let principal = authenticate(state, &params).map_err(|reply| reply.into_response(format))?;
    let action = actions::find_action(params.get("action")).ok_or_else(|| {
        Reply::new_error(
            400,
            "error:action",
            r#"Unknown or missing "action" parameter"#,
        )
        .into_response(format)
    })?;
    Ok((action, format, principal, params))
}

/// Merges the query and the body, whose values take precedence. A body that is not a form is ignored.
fn parse_params(request: &Request) -> Result<Form, Problem> {
    let content_type = String::from_utf8_lossy(request.header("content-type").unwrap_or_default());
    let media_type = content_type.split(';').next().unwrap_or_default();
    let mut params = match &*media_type.trim().to_ascii_lowercase() {
        _ if request.body.is_empty() => Form::default(),
        "multipart/form-data" => {
            let form = Form::parse_multipart(&content_type, Bytes::copy_from_slice(request.body));
            form.ok_or_else(|| Problem::new(400, None, "the multipart body is malformed"))?
                .0
        }
        "application/x-www-form-urlencoded" => Form::parse(request.body),
        _ => Form::default(),
    };
    for (name, value) in Form::parse(request.query.unwrap_or_default().as_bytes()).pairs() {
        params.add_field(name, value);
    }
    Ok(params)
}

/// The API key is `signature`, or else `password` with any `username`.
fn authenticate(state: &AppState, params: &Form) -> Result<Principal, Reply> {
    let reject = |message| Err(Reply::new_error(403, "error:auth", message));
    let Some(key) = params.find("signature").or(params.find("password")) else {
        return match state.is_public {
            true => Ok(Principal::ANONYMOUS),
            false => reject("Please log in"),
        };
    };
    match state.keys.authenticate_key(key.as_bytes()) {
        // Such a signature is a hash of the time and the key, of which only a digest is stored.
        Err(AuthError::UnknownKey) if params.has_field("timestamp") => {
            reject("Time-limited signatures are not supported: send the API key as signature")
        }
        result => Ok(result?),
    }
}
