//! How sign-ins and sign-outs reach other nodes.

use super::*;
use crate::support::helpers::{get_stores, start_nodes};
use crate::support::{Backend, wait_until};

#[test]
fn session_changes_reload_no_api_keys() {
    let backend = Backend::start_fleet();
    let ((postgres, _), nodes) = (get_stores(&backend).unwrap(), start_nodes(&backend));
    let key = issue_key(&nodes[0], "acme", "read");
    postgres.wait_for_change_log_sync(&nodes[1]);
    // A reload would find this revocation, which is not in the change log.
    postgres.execute("UPDATE carom.api_keys SET revoked_at = 1");
    let sign_in = || {
        let cookie = get_session_cookie(&nodes[0], get_secret(&key));
        make_same_origin_client(&nodes[1]).with_header("Cookie", &cookie)
    };
    let (evicted_client, signed_out_client) = (sign_in(), sign_in());
    evicted_client.get("/admin").expect_status(200);
    signed_out_client.get("/admin").expect_status(200);

    submit_form(&signed_out_client, "/admin/sign-out", &[]).expect_status(303);
    assert_eq!(
        signed_out_client.get("/admin").location(),
        Some(SIGN_IN_PATH)
    );
    let newest_clients = [(); 50].map(|()| sign_in());
    wait_until("the oldest session is evicted", || {
        evicted_client.get("/admin").location() == Some(SIGN_IN_PATH)
    });
    newest_clients[49].get("/admin").expect_status(200);

    // Nodes of 0.1.0 reload their sessions only after this first line.
    let sql =
        "SELECT split_part(keys, chr(10), 1) FROM carom.changes ORDER BY position DESC LIMIT 1";
    assert_eq!(postgres.query_value::<String>(sql), "?access");
}
