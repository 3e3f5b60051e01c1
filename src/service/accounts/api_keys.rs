//! Issuing and revoking API keys.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::auth::{ApiKey, Principal};
use crate::model::{KEY_ID_BYTES, Millis, Owner, Role, Title, now_ms};
use crate::service::audit::write_admin_entry;
use crate::service::{AccountService, Error, Page, Pagination, Result, require_role, to_timestamp};
use crate::store::{QueryTimeout, StoredKey};

#[derive(Default, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct NewKey {
    /// The owner whose links the key can read and create. Defaults to the caller's owner.
    pub owner: Option<String>,
    /// Defaults to `write`.
    pub role: Option<Role>,
    /// What the key is for.
    pub name: Option<String>,
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct KeyView {
    /// Identifies the key. Not a secret.
    pub id: String,
    pub owner: String,
    pub role: Role,
    pub name: Option<String>,
    #[schema(value_type = String, format = DateTime)]
    pub created_at: Timestamp,
}

#[derive(Serialize, ToSchema)]
pub struct IssuedKey {
    /// The secret, which is shown only this once.
    pub key: String,
    #[serde(flatten)]
    pub view: KeyView,
}

impl AccountService {
    pub fn create_key(&self, principal: &Principal, request: &NewKey) -> Result<IssuedKey> {
        let owner = (request.owner.as_deref())
            .map_or_else(|| Ok(principal.owner.clone()), str::parse)
            .map_err(|error| Error::invalid_field("owner", error))?;
        if owner == Owner::ANONYMOUS {
            let reason = "cannot be anonymous, which stands for callers without a key";
            return Err(Error::invalid_field("owner", reason));
        }
        let name = request.name.as_deref().map(Title::parse).transpose();
        name.map_err(|error| Error::invalid_field("name", error))?;
        let key = ApiKey::generate();
        let stored_key = key.to_stored_key(
            owner,
            request.role.unwrap_or(Role::Write),
            request.name.clone(),
        );
        self.update_auth_state(principal, |db| {
            db.adjust_link_counts([(&stored_key.owner, 0)])?;
            let view = KeyView::from_stored(&stored_key);
            write_admin_entry(db, principal, "key.create", &view.id, (), &view)?;
            Ok(db.add_api_key(&stored_key)?)
        })?;
        Ok(IssuedKey {
            key: key.expose_secret().to_owned(),
            view: KeyView::from_stored(&stored_key),
        })
    }

    /// Lists the active keys, oldest first, excluding the node's own `--api-key`.
    pub fn list_keys(&self, principal: &Principal) -> Result<Vec<KeyView>> {
        require_role(principal, Role::Admin)?;
        let keys = self
            .store
            .read(QueryTimeout::Interactive, |db| db.list_api_keys())?;
        Ok(keys
            .iter()
            .filter(|key| key.is_active())
            .map(KeyView::from_stored)
            .collect())
    }

    /// Returns one page of [`Self::list_keys`].
    pub fn list_key_page(
        &self,
        principal: &Principal,
        paging: &Pagination,
    ) -> Result<Page<KeyView>> {
        require_role(principal, Role::Admin)?;
        let position = paging.decode_cursor(|text| {
            let (created_at, id) = text.split_once(' ')?;
            // The largest digest that starts with the id.
            let mut digest = [u8::MAX; 32];
            hex::decode_to_slice(id, &mut digest[..KEY_ID_BYTES]).ok()?;
            Some((created_at.parse().ok()?, digest))
        })?;
        let (created_at, digest) = position.unwrap_or((Millis::MIN, [0; 32]));
        let fetch_keys = |limit| {
            let keys = self.store.read(QueryTimeout::Interactive, |db| {
                db.list_active_keys_after((created_at, &digest), limit)
            })?;
            Ok(keys.iter().map(KeyView::from_stored).collect())
        };
        paging.fetch_page(fetch_keys, |key: &KeyView| {
            format!("{} {}", key.created_at.as_millisecond(), key.id)
        })
    }

    /// The last admin key is revoked only with `force`, or on a node that has a key of its own.
    pub fn revoke_key(&self, principal: &Principal, id: &str, force: bool) -> Result<()> {
        self.update_auth_state(principal, |db| {
            let (matching_keys, other_keys): (Vec<_>, Vec<_>) = (db.list_api_keys()?.into_iter())
                .filter(StoredKey::is_active)
                .partition(|key| format_key_id(key).eq_ignore_ascii_case(id.trim()));
            let key = matching_keys
                .first()
                .ok_or(Error::ResourceNotFound("key"))?;
            let is_last_admin_key = key.role == Role::Admin
                && other_keys.iter().all(|key| key.role != Role::Admin)
                && !self.keys.has_configured_key();
            if is_last_admin_key && !force {
                return Err(Error::Conflict(
                    "this is the last admin key: create another first, or revoke it with force"
                        .into(),
                ));
            }
            let view = KeyView::from_stored(key);
            write_admin_entry(db, principal, "key.revoke", &view.id, &view, ())?;
            Ok(db.revoke_api_key(&key.digest, now_ms())?)
        })
    }
}

impl KeyView {
    fn from_stored(key: &StoredKey) -> Self {
        Self {
            id: format_key_id(key),
            owner: key.owner.to_string(),
            role: key.role,
            name: key.name.clone(),
            created_at: to_timestamp(key.created_at),
        }
    }
}

fn format_key_id(key: &StoredKey) -> String {
    hex::encode(&key.digest[..KEY_ID_BYTES])
}
