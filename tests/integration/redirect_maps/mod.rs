//! Redirect maps, through real nodes.

mod deployments;
mod differential;
mod list_formats;
mod management;
mod requests;
