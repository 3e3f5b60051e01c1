//! The OpenAPI 3.1 document, generated from the route table and the body types.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use serde_json::{Value, json};
use utoipa::ToSchema;

use super::route::{AuthRequirement, HandlerResult, Route};
use super::routes::{RESOLVE_ROUTE, ROUTES};
use super::{ApiRequest, AppState};
use crate::management::PoolKind;
use crate::server::message::{Problem, Response};

/// Client generators skip a body unless it is JSON or has this type.
const BINARY_MEDIA_TYPE: &str = "application/octet-stream";

/// Builds the OpenAPI operation of a route. Everything derivable from the route table is added
/// automatically: parameters, security requirements and the common error responses.
pub(super) struct OperationBuilder {
    operation: Value,
    schemas: BTreeMap<String, Value>,
}

/// A query parameter.
pub(super) struct QueryParam {
    pub name: &'static str,
    pub is_required: bool,
    description: &'static str,
    schema: fn() -> Value,
}

impl QueryParam {
    pub const fn new<T: ToSchema>(name: &'static str, description: &'static str) -> Self {
        Self {
            name,
            is_required: false,
            description,
            schema: || json!(T::schema()),
        }
    }

    pub const fn string(name: &'static str, description: &'static str) -> Self {
        Self::new::<String>(name, description)
    }

    pub const fn integer<const MIN: u32, const MAX: u32>(
        name: &'static str,
        description: &'static str,
    ) -> Self {
        Self {
            schema: || json!({ "type": "integer", "minimum": MIN, "maximum": MAX }),
            ..Self::string(name, description)
        }
    }

    pub const fn tag(description: &'static str) -> Self {
        Self {
            schema: || json!({ "type": "string", "pattern": r"^[^\x00]*[^\s\x00][^\x00]*$" }),
            ..Self::string("tag", description)
        }
    }

    pub const fn required(self) -> Self {
        Self {
            is_required: true,
            ..self
        }
    }
}

impl OperationBuilder {
    /// `operation_id` names the operation in generated clients.
    pub fn with_summary(mut self, operation_id: &str, summary: &str) -> Self {
        self.operation["operationId"] = operation_id.into();
        self.operation["summary"] = summary.into();
        self
    }

    /// Declares a JSON request body of type `T`.
    pub fn with_json_body<T: ToSchema>(mut self) -> Self {
        let content = json!({ "application/json": { "schema": self.register_schema::<T>() } });
        self.operation["requestBody"] = json!({ "required": true, "content": content });
        self.with_errors(&[413])
    }

    /// Marks `field` as required in the schema set by [`with_json_body`](Self::with_json_body).
    pub fn with_required_field(mut self, field: &str) -> Self {
        let schema = &mut self.operation["requestBody"]["content"]["application/json"]["schema"];
        let not_null = json!({ field: { "not": { "type": "null" } } });
        *schema = json!({ "allOf": [schema, { "required": [field], "properties": not_null }] });
        self
    }

    /// Constrains the route's `{name}` path parameter to the regular expression `pattern`.
    pub fn with_path_pattern(mut self, pattern: &str) -> Self {
        self.operation["parameters"][0]["schema"]["pattern"] = pattern.into();
        self
    }

    /// Declares a request body that is a file of any type.
    pub fn with_file_body(mut self) -> Self {
        let content = json!({
            BINARY_MEDIA_TYPE: { "schema": build_binary_schema() },
            "text/plain": { "schema": { "type": "string" } },
        });
        self.operation["requestBody"] = json!({ "content": content });
        self.with_errors(&[413])
    }

    /// Declares a request body that is stored with its `Content-Type`.
    pub fn with_binary_body(self) -> Self {
        let mut builder = self.with_file_body();
        builder.operation["requestBody"]["description"] = "Stored with its `Content-Type`.".into();
        builder
    }

    /// Declares a success response with a JSON body of type `T`.
    pub fn with_json_response<T: ToSchema>(mut self, status: u16) -> Self {
        let content = json!({ "application/json": { "schema": self.register_schema::<T>() } });
        self.with_response(status, content)
    }

    /// Declares a 200 response whose body has one of `media_types`.
    pub fn with_media_response(self, media_types: &[&str]) -> Self {
        let content = match media_types {
            ["application/json"] => {
                json!({ "application/json": { "schema": { "type": "object" } } })
            }
            _ => (media_types.iter().chain([&BINARY_MEDIA_TYPE]))
                .map(|&media_type| (media_type, json!({ "schema": build_binary_schema() })))
                .collect(),
        };
        self.with_response(200, content)
    }

    /// Declares that the 200 response may be CSV instead.
    pub fn with_csv_alternative(mut self) -> Self {
        self.operation["responses"]["200"]["content"]["text/csv"] =
            json!({ "schema": { "type": "string" } });
        self
    }

    /// Declares a 204 response.
    pub fn with_empty_response(self) -> Self {
        self.with_response(204, Value::Null)
    }

    /// Declares error `statuses` in addition to the defaults: 400, 401, 403, 429, 500, 503, and 404
    /// for a route with a path parameter.
    pub fn with_errors(mut self, statuses: &[u16]) -> Self {
        let content =
            json!({ "application/problem+json": { "schema": self.register_schema::<Problem>() } });
        (statuses.iter()).fold(self, |builder, &status| {
            builder.with_response(status, content.clone())
        })
    }

    /// Declares support for the `Idempotency-Key` header.
    pub fn with_idempotency_key(mut self) -> Self {
        self.add_parameter(json!({
            "name": "Idempotency-Key",
            "in": "header",
            "description": "For 24 hours, repeating a request with this key creates no duplicate.",
            "schema": { "type": "string", "minLength": 1, "maxLength": 255 },
        }));
        self.with_errors(&[422])
    }

    /// Declares support for the `If-Match` header.
    pub fn with_if_match(mut self) -> Self {
        self.add_parameter(json!({
            "name": "If-Match",
            "in": "header",
            "description": "The `ETag` that the resource must have, or `*` for any.",
            "schema": { "type": "string" },
        }));
        self.with_errors(&[412])
    }

    /// Declares an error response whose problem details have the additional members of `T`.
    pub fn with_problem_response<T: ToSchema>(mut self, status: u16) -> Self {
        let content =
            json!({ "application/problem+json": { "schema": self.register_schema::<T>() } });
        self.with_response(status, content)
    }

    fn from_route(route: &Route) -> Self {
        let tag = route.path.trim_start_matches("/api/v1").split('/').nth(1);
        let security = match route.auth {
            AuthRequirement::Unauthenticated => json!([]),
            AuthRequirement::KeyOrPublic | AuthRequirement::AdminKeyOrAdminPort => {
                json!([{ "key": [] }, {}])
            }
            AuthRequirement::Key | AuthRequirement::AdminKey => json!([{ "key": [] }]),
        };
        let mut builder = Self {
            operation: json!({ "tags": [tag], "security": security, "parameters": [] }),
            schemas: BTreeMap::new(),
        };
        if matches!(
            route.auth,
            AuthRequirement::AdminKey | AuthRequirement::AdminKeyOrAdminPort
        ) {
            builder.operation["description"] = "Needs an admin key.".into();
        }
        for name in route.path.split(['{', '}']).skip(1).step_by(2) {
            let schema = json!({ "type": "string", "minLength": 1 });
            builder.add_parameter(
                json!({ "name": name, "in": "path", "required": true, "schema": schema }),
            );
            builder = builder.with_errors(&[404]);
        }
        for param in route.params {
            builder.add_parameter(json!({
                "name": param.name,
                "in": "query",
                "description": param.description,
                "required": param.is_required,
                "allowEmptyValue": !param.is_required,
                "schema": (param.schema)(),
            }));
        }
        let error_statuses: &[_] = match route.pool_kind {
            _ if route.auth == AuthRequirement::Unauthenticated => &[400, 429, 503],
            PoolKind::Monitoring => &[400, 401, 403, 429, 503],
            _ => &[400, 401, 403, 429, 500, 503],
        };
        (route.openapi)(builder.with_errors(error_statuses))
    }

    fn add_parameter(&mut self, parameter: Value) {
        if let Some(parameters) = self.operation["parameters"].as_array_mut() {
            parameters.push(parameter);
        }
    }

    fn with_response(mut self, status: u16, content: Value) -> Self {
        let response = &mut self.operation["responses"][status.to_string()];
        response["description"] = Problem::new(status, None, "").title.into();
        if !content.is_null() {
            response["content"] = content;
        }
        self
    }

    fn register_schema<T: ToSchema>(&mut self) -> Value {
        let mut schemas = vec![(T::name().into_owned(), T::schema())];
        T::schemas(&mut schemas);
        (self.schemas).extend(
            schemas
                .into_iter()
                .map(|(name, schema)| (name, json!(schema))),
        );
        json!({ "$ref": format!("#/components/schemas/{}", T::name()) })
    }
}

fn build_binary_schema() -> Value {
    json!({ "type": "string", "format": "binary" })
}

pub(super) fn get_openapi_document(_: &AppState, _: &ApiRequest) -> HandlerResult {
    static DOCUMENT: LazyLock<Value> = LazyLock::new(build_document);
    Ok(Response::json(200, &*DOCUMENT))
}

fn iter_routes() -> impl Iterator<Item = &'static Route> {
    ROUTES.iter().chain([&RESOLVE_ROUTE])
}

fn build_document() -> Value {
    let (mut paths, mut schemas) = (json!({}), BTreeMap::new());
    for route in iter_routes() {
        let builder = OperationBuilder::from_route(route);
        paths[route.path][format!("{:?}", route.method).to_lowercase()] = builder.operation;
        schemas.extend(builder.schemas);
    }
    json!({
        "openapi": "3.1.0",
        "info": {
            "title": "carom",
            "description": env!("CARGO_PKG_DESCRIPTION"),
            "version": env!("CARGO_PKG_VERSION"),
            "license": { "name": "MIT", "identifier": "MIT" },
        },
        "paths": paths,
        "components": {
            "schemas": schemas,
            "securitySchemes": { "key": {
                "type": "http",
                "scheme": "bearer",
                "description": "An API key or a JWT. With a JWT, the header `Carom-Team` selects a team.",
            } },
        },
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_route_has_unique_operation_id_summary_and_success_response() {
        let mut operation_ids = Vec::new();
        for route in iter_routes() {
            let (operation, path) = (OperationBuilder::from_route(route).operation, route.path);
            assert!(operation["summary"].is_string(), "{path} needs `.openapi`");
            let mut statuses = operation["responses"].as_object().unwrap().keys();
            assert!(
                statuses.any(|status| status.starts_with('2')),
                "{path} has no 2xx response"
            );
            assert!(!operation_ids.contains(&operation["operationId"]), "{path}");
            operation_ids.push(operation["operationId"].clone());
        }
    }

    #[test]
    fn referenced_schemas_exist_and_have_unique_names() {
        let document = build_document();
        let schemas = &document["components"]["schemas"];
        for (name, schema) in
            iter_routes().flat_map(|route| OperationBuilder::from_route(route).schemas)
        {
            assert_eq!(schemas[&name], schema, "two types are called {name}");
        }
        for reference in document.to_string().split("#/components/schemas/").skip(1) {
            let name = reference.split('"').next().unwrap();
            assert!(schemas.get(name).is_some(), "{name} is missing");
        }
    }
}
