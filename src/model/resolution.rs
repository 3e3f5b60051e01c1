//! The result of resolving a path, as returned to an application's middleware.

use serde::Serialize;

use super::{Kind, Status};

#[derive(Serialize, utoipa::ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Resolution {
    pub kind: Kind,
    pub status: Status,
    /// With the rest of the path, where the link forwards it. Null where the target depends on
    /// the request (rules, a password, a click limit, a confirmation): proxy it to carom.
    pub url: Option<String>,
    pub forward_query: bool,
}
