//! The definition of an API route, and the errors for a request that matches none.

use super::openapi::{OperationBuilder, QueryParam};
use super::routes::ROUTES;
use super::{ApiRequest, AppState};
use crate::management::form::Form;
use crate::management::{PoolKind, router};
use crate::server::message::{Method, Problem, Request, Response};

/// `Err` is also a response: it exists only so that a handler can return early with `?`.
pub(super) type HandlerResult = Result<Response, Response>;

pub(super) struct Route {
    pub method: Method,
    /// See [`router`] for its parameters.
    pub path: &'static str,
    /// The accepted query parameters.
    pub params: &'static [QueryParam],
    pub auth: AuthRequirement,
    pub pool_kind: PoolKind,
    pub handler: fn(&AppState, &ApiRequest) -> HandlerResult,
    /// Describes the route's OpenAPI operation.
    pub openapi: fn(OperationBuilder) -> OperationBuilder,
}

/// The authentication that the event loop enforces. `Services` checks what a key's role permits.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum AuthRequirement {
    Unauthenticated,
    Key,
    KeyOrPublic,
    AdminKey,
    AdminKeyOrAdminPort,
}

pub(super) const fn define_route(
    method: Method,
    path: &'static str,
    handler: fn(&AppState, &ApiRequest) -> HandlerResult,
) -> Route {
    Route {
        method,
        path,
        params: &[],
        auth: AuthRequirement::Key,
        pool_kind: PoolKind::General,
        handler,
        openapi: |builder| builder,
    }
}

impl Route {
    pub const fn openapi(self, openapi: fn(OperationBuilder) -> OperationBuilder) -> Self {
        Self { openapi, ..self }
    }

    pub const fn with_params(self, params: &'static [QueryParam]) -> Self {
        Self { params, ..self }
    }

    pub const fn with_auth(self, auth: AuthRequirement) -> Self {
        Self { auth, ..self }
    }

    pub const fn with_pool(self, pool_kind: PoolKind) -> Self {
        Self { pool_kind, ..self }
    }

    /// Returns the matching route and its path parameters.
    pub fn from_request(
        request: &Request,
    ) -> Result<(&'static Self, router::PathParams), Response> {
        router::find_route(ROUTES, |route| (route.method, route.path), request).map_err(|methods| {
            if methods.is_empty() {
                let detail = "there is no such route; a slash in a code is written %2F";
                return Response::problem(404, detail);
            }
            let names = Vec::from_iter(methods.iter().map(|method| format!("{method:?}")));
            let allowed_methods = names.join(", ").to_uppercase();
            Response::problem(405, &format!("this route takes {allowed_methods}"))
                .header("Allow", allowed_methods)
        })
    }

    pub fn parse_query(&self, request: &Request) -> Result<Form, Problem> {
        Form::parse_strict(request.query.unwrap_or_default().as_bytes(), |name| {
            let param = self.params.iter().find(|param| param.name == name)?;
            Some(param.is_required)
        })
    }
}
