//! JWT authentication against an identity provider, and plan changes and suspension of token
//! owners.

use std::io::{Read, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use aws_lc_rs::encoding::AsDer;
use aws_lc_rs::rsa;
use aws_lc_rs::signature::{ECDSA_P256_SHA256_FIXED_SIGNING, EcdsaKeyPair, Ed25519KeyPair};
use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use jsonwebtoken::jwk::Jwk;
use jsonwebtoken::{Algorithm, EncodingKey, Header};
use parking_lot::Mutex;
use serde_json::{Value, json};

use crate::support::helpers::*;
use crate::support::webhook_receiver::wait_for_change_log;
use crate::support::{
    Backend, HttpClient, MockServer, Node, NodeBuilder, wait_for_value, wait_until,
};

on_both_backends!(plans_and_suspension_apply_to_tokens_and_keys_on_every_node);

const ISSUER: &str = "https://id.example.com";
const ME_PATH: &str = "/api/v1/me";

pub struct Signer {
    header: Header,
    key: EncodingKey,
}

impl Signer {
    pub fn new(algorithm: Algorithm, kid: &str) -> Self {
        let key = match algorithm {
            Algorithm::ES256 => {
                let key_pair = EcdsaKeyPair::generate(&ECDSA_P256_SHA256_FIXED_SIGNING).unwrap();
                EncodingKey::from_ec_der(key_pair.to_pkcs8v1().unwrap().as_ref())
            }
            Algorithm::EdDSA => {
                let key_pair = Ed25519KeyPair::generate().unwrap();
                EncodingKey::from_ed_der(key_pair.to_pkcs8v1().unwrap().as_ref())
            }
            Algorithm::HS256 => EncodingKey::from_secret(&[7; 32]).unwrap(),
            _ => {
                let pkcs8 = rsa::KeyPair::generate(rsa::KeySize::Rsa2048)
                    .unwrap()
                    .as_der()
                    .unwrap();
                // The PKCS #1 key follows a fixed-length PKCS #8 header.
                EncodingKey::from_rsa_der(&pkcs8.as_ref()[26..])
            }
        };
        let mut header = Header::new(algorithm);
        header.kid = Some(kid.into());
        Self { header, key }
    }

    /// Signs a valid token for `ann` with `overrides` applied. A null value removes the claim.
    pub fn sign_token(&self, overrides: Value) -> String {
        let mut claims =
            json!({ "iss": ISSUER, "aud": "carom", "sub": "ann", "exp": get_unix_time() + 600 });
        let claim_map = claims.as_object_mut().unwrap();
        claim_map.extend(overrides.as_object().unwrap().clone());
        claim_map.retain(|_, value| !value.is_null());
        jsonwebtoken::encode(&self.header, &claims, &self.key).unwrap()
    }

    pub fn make_client(&self, node: &Node, overrides: Value) -> HttpClient {
        node.anonymous_client()
            .with_api_key(&self.sign_token(overrides))
    }

    fn get_status(&self, node: &Node) -> u16 {
        self.make_client(node, json!({})).get(ME_PATH).status
    }
}

pub struct MockIdentityProvider {
    server: MockServer,
    /// The JWKS document, or `None` while the provider is unavailable.
    document: Arc<Mutex<Option<String>>>,
    fetch_count: Arc<AtomicUsize>,
}

impl MockIdentityProvider {
    pub fn with_keys(signers: &[&Signer]) -> Self {
        let (document, fetch_count) = <(Arc<Mutex<Option<String>>>, Arc<AtomicUsize>)>::default();
        let server = MockServer::with_handler({
            let (document, fetch_count) = (Arc::clone(&document), Arc::clone(&fetch_count));
            move |_| {
                fetch_count.fetch_add(1, Ordering::Relaxed);
                let document = document.lock().clone();
                document.map_or(("502 Bad Gateway".into(), String::new()), |body| {
                    ("200 OK".into(), body)
                })
            }
        });
        let provider = Self {
            server,
            document,
            fetch_count,
        };
        provider.publish_keys(signers);
        provider
    }

    fn publish_keys(&self, signers: &[&Signer]) {
        let to_jwk = |Signer { header, key }: &&Signer| {
            let mut jwk = Jwk::from_encoding_key(key, header.alg).unwrap();
            jwk.common.key_id = header.kid.clone();
            json!(jwk)
        };
        let unsupported_key = json!({ "kty": "unheard-of" });
        let keys = Vec::from_iter(signers.iter().map(to_jwk).chain([unsupported_key]));
        *self.document.lock() = Some(json!({ "keys": keys }).to_string());
    }

    fn set_unavailable(&self) {
        *self.document.lock() = None;
    }

    fn get_fetch_count(&self) -> usize {
        self.fetch_count.load(Ordering::Relaxed)
    }

    fn configure_node(&self, builder: NodeBuilder) -> NodeBuilder {
        builder.args([
            "--jwks-url",
            &self.server.url("/jwks"),
            "--jwt-issuer",
            ISSUER,
            "--jwt-audience",
            "carom",
        ])
    }

    /// Starts a node and waits until it has fetched the provider's keys.
    pub fn start_node(&self, builder: NodeBuilder) -> Node {
        let node = self.configure_node(builder).start();
        node.wait_for_log("fetched the identity provider's keys");
        node
    }
}

fn get_unix_time() -> i64 {
    jiff::Timestamp::now().as_second()
}

#[test]
fn token_grants_write_role_for_its_subject_only() {
    let signers = [Algorithm::RS256, Algorithm::ES256, Algorithm::EdDSA]
        .map(|algorithm| Signer::new(algorithm, &format!("{algorithm:?}")));
    let provider = MockIdentityProvider::with_keys(&signers.each_ref());
    let node = provider.start_node(Node::builder());
    for (index, signer) in signers.iter().enumerate() {
        let ann_client = signer.make_client(
            &node,
            json!({ "aud": ["other", "carom"], "nbf": get_unix_time() }),
        );
        let path = make_link_path(&ann_client.create_link(&make_target(index)));
        assert_eq!(
            ann_client
                .patch(&path, &json!({ "title": "t" }))
                .expect_status(200)
                .json()["owner"],
            "ann"
        );
        signer
            .make_client(&node, json!({ "sub": "auth0|bob" }))
            .get(&path)
            .expect_status(404);
        for path in ["/api/v1/keys", "/metrics", "/api/v1/resolve/a"] {
            ann_client.get(path).expect_status(403);
            signer
                .make_client(&node, json!({ "jti": path }))
                .get(path)
                .expect_status(403);
        }
    }
    // The body exceeds the limit for unauthenticated clients, and the token is not cached yet.
    let rows = Vec::from_iter(
        (0..20).map(|index| json!({ "url": make_target(format!("{index:020000}")) })),
    );
    let carl_client = signers[0].make_client(&node, json!({ "sub": "carl" }));
    assert_eq!(
        carl_client
            .post(BATCH_PATH, &json!({ "urls": rows }))
            .expect_status(200)
            .json()["results"][19]["owner"],
        "carl"
    );
    assert_eq!(provider.get_fetch_count(), 1);
}

#[test]
fn cognito_access_token_and_every_listed_issuer_are_accepted() {
    const SECOND_ISSUER: &str = "https://sts.example.com/";
    let signer = Signer::new(Algorithm::ES256, "a");
    let provider = MockIdentityProvider::with_keys(&[&signer]);
    let node = provider.start_node(Node::builder().args(["--jwt-issuer", SECOND_ISSUER]));
    let access_token =
        |aud, client_id| json!({ "aud": aud, "client_id": client_id, "token_use": "access" });
    for (overrides, expected_status) in [
        (json!({ "iss": ISSUER }), 200),
        (json!({ "iss": SECOND_ISSUER }), 200),
        (json!({ "iss": "https://other.example.com" }), 401),
        (access_token(None, Some("carom")), 200),
        (access_token(None, Some("other")), 401),
        (access_token(None, None), 401),
        (access_token(Some(json!("other")), Some("carom")), 401),
        (access_token(Some(json!([])), Some("carom")), 401),
        (access_token(Some(json!(5)), Some("carom")), 401),
        (json!({ "aud": null, "client_id": "carom" }), 401),
    ] {
        let response = signer.make_client(&node, overrides.clone()).get(ME_PATH);
        assert_eq!(response.status, expected_status, "{overrides}");
    }
}

#[test]
fn chunked_body_waits_for_verification_of_uncached_token() {
    let [old_signer, new_signer] = ["old", "new"].map(|kid| Signer::new(Algorithm::ES256, kid));
    let provider = MockIdentityProvider::with_keys(&[&old_signer]);
    let node = provider.start_node(Node::builder());
    provider.publish_keys(&[&new_signer]);
    let streams = (0..30).map(|index| {
        let token = new_signer.sign_token(json!({ "sub": format!("user{index}") }));
        let head = format!(
            "POST {URLS_PATH} HTTP/1.1\r\nHost: h\r\nAuthorization: Bearer {token}\r\n\
             Transfer-Encoding: chunked\r\nExpect: 100-continue\r\nConnection: close\r\n\r\n"
        );
        send_raw_request(&node, &head)
    });
    let body = json!({ "url": make_target("a") }).to_string();
    for (index, mut stream) in Vec::from_iter(streams).into_iter().enumerate() {
        let mut continue_response = [0; 25];
        stream.read_exact(&mut continue_response).unwrap();
        assert_eq!(&continue_response, b"HTTP/1.1 100 Continue\r\n\r\n");
        write!(stream, "{:x}\r\n{body}\r\n0\r\n\r\n", body.len()).unwrap();
        let response = read_until_closed(stream);
        assert!(response.starts_with("HTTP/1.1 201"), "{response}");
        assert!(response.contains(&format!("\"user{index}\"")), "{response}");
    }
}

#[test]
fn invalid_token_is_rejected_with_reason() {
    let (signer, hmac_signer) = (
        Signer::new(Algorithm::ES256, "a"),
        Signer::new(Algorithm::HS256, "b"),
    );
    let provider = MockIdentityProvider::with_keys(&[&signer, &hmac_signer]);
    let node = provider.start_node(Node::builder().args(["--public"]));
    let valid_token = signer.sign_token(json!({}));
    let unsigned_header = BASE64_URL_SAFE_NO_PAD.encode(r#"{"alg":"none","kid":"a"}"#);
    let link = json!({ "url": make_target("a") });
    for (token, reason) in [
        (
            signer.sign_token(json!({ "exp": get_unix_time() - 60 })),
            "has expired",
        ),
        (
            signer.sign_token(json!({ "nbf": get_unix_time() + 600 })),
            "not valid yet",
        ),
        (
            signer.sign_token(json!({ "iss": "https://other.example.com" })),
            "another issuer",
        ),
        (
            signer.sign_token(json!({ "aud": "other" })),
            "another audience",
        ),
        (signer.sign_token(json!({ "exp": null })), "exp"),
        (signer.sign_token(json!({ "iss": null })), "iss"),
        (signer.sign_token(json!({ "aud": null })), "aud"),
        (signer.sign_token(json!({ "sub": null })), "sub"),
        (signer.sign_token(json!({ "sub": "admin" })), "subject"),
        (signer.sign_token(json!({ "sub": "anonymous" })), "subject"),
        (signer.sign_token(json!({ "sub": " ann" })), "subject"),
        (
            Signer::new(Algorithm::ES256, "a").sign_token(json!({})),
            "wrong signature",
        ),
        (hmac_signer.sign_token(json!({})), "algorithm"),
        (
            format!(
                "{unsigned_header}.{}.",
                valid_token.split('.').nth(1).unwrap()
            ),
            "cannot be read",
        ),
    ] {
        let detail = assert_problem(
            node.anonymous_client()
                .with_api_key(&token)
                .post(URLS_PATH, &link),
            401,
            None,
        );
        assert!(detail.contains(reason), "{reason}: {detail}");
    }
    // A forged token counts as unauthenticated, so the request is rejected before its body is sent.
    let forged_token = Signer::new(Algorithm::ES256, "a").sign_token(json!({}));
    let head = format!(
        "POST {BATCH_PATH} HTTP/1.1\r\nHost: h\r\nAuthorization: Bearer {forged_token}\r\nContent-Length: 999999\r\n\r\n"
    );
    assert!(read_until_closed(send_raw_request(&node, &head)).starts_with("HTTP/1.1 401"));
    // A cached token also expires, after the clock skew allowance of 30 s.
    let expiring_client = signer.make_client(&node, json!({ "exp": get_unix_time() - 27 }));
    expiring_client.get(ME_PATH).expect_status(200);
    wait_until("the token expires", || {
        expiring_client.get(ME_PATH).status == 401
    });
}

#[test]
fn unknown_key_id_triggers_rate_limited_jwks_fetch() {
    let [old_signer, new_signer, unlisted_signer] =
        ["old", "new", "unlisted"].map(|kid| Signer::new(Algorithm::ES256, kid));
    let provider = MockIdentityProvider::with_keys(&[&old_signer]);
    let node = provider.start_node(Node::builder());
    let cached_token_client = old_signer.make_client(&node, json!({}));
    cached_token_client.get(ME_PATH).expect_status(200);
    provider.publish_keys(&[&new_signer]);
    assert_eq!(new_signer.get_status(&node), 200);
    cached_token_client.get(ME_PATH).expect_status(401);
    (0..20).for_each(|_| assert_eq!(unlisted_signer.get_status(&node), 401));
    assert!(
        provider.get_fetch_count() <= 3,
        "{} fetches",
        provider.get_fetch_count()
    );
}

#[test]
fn client_that_fills_verification_queue_gets_429() {
    let [listed_signer, unlisted_signer] =
        ["listed", "unlisted"].map(|kid| Signer::new(Algorithm::ES256, kid));
    let provider = MockIdentityProvider::with_keys(&[&listed_signer]);
    let node = provider.start_node(Node::builder());
    let client = unlisted_signer.make_client(&node, json!({}));
    let (sender, statuses) = std::sync::mpsc::channel();
    std::thread::scope(|scope| {
        // Stalls the fetch that the unknown key triggers.
        let _document = provider.document.lock();
        let send_request = || sender.send(client.get(ME_PATH).status).unwrap();
        (0..300).for_each(|_| drop(scope.spawn(send_request)));
        // A queued request may time out first.
        assert!(statuses.iter().take(300).any(|status| status == 429));
    });
}

#[test]
fn jwks_is_refreshed_and_cached_during_provider_outage() {
    let [first_signer, second_signer] =
        ["first", "second"].map(|kid| Signer::new(Algorithm::ES256, kid));
    let provider = MockIdentityProvider::with_keys(&[]);
    provider.set_unavailable();
    let node = provider
        .configure_node(Node::builder().args(["--jwks-refresh", "1s"]))
        .start();
    assert_eq!(first_signer.get_status(&node), 503);
    node.api_client().get(ME_PATH).expect_status(200);
    provider.publish_keys(&[&first_signer]);
    wait_until("the key is fetched", || {
        first_signer.get_status(&node) == 200
    });

    provider.set_unavailable();
    wait_until("the outage is detected", || {
        second_signer.get_status(&node) == 503
    });
    let ann_client = first_signer.make_client(&node, json!({ "jti": "new" }));
    ann_client.get(ME_PATH).expect_status(200);
    provider.publish_keys(&[&second_signer]);
    let error_response = wait_for_value("the key is withdrawn", || {
        Some(ann_client.get(ME_PATH)).filter(|response| response.status != 200)
    });
    assert!(assert_problem(error_response, 401, None).contains("does not list"));
}

#[test]
fn jwks_url_requires_issuer_audience_and_https() {
    for (flags, expected_text) in [
        (
            "--jwks-url https://localhost/jwks --jwt-issuer i",
            "--jwt-audience",
        ),
        ("--jwt-issuer i --jwt-audience a", "--jwks-url"),
        // The audience is omitted so that startup fails even if the URL were accepted.
        (
            "--jwks-url http://id.invalid/jwks --jwt-issuer i",
            "must start with https://",
        ),
    ] {
        let line = Node::builder()
            .args(flags.split(' '))
            .expect_start_failure()
            .remove(0)
            .raw;
        assert!(line.contains(expected_text), "{line}");
    }
}

fn plans_and_suspension_apply_to_tokens_and_keys_on_every_node(backend: &Backend) {
    let signer = Signer::new(Algorithm::ES256, "a");
    let provider = MockIdentityProvider::with_keys(&[&signer]);
    let nodes = Vec::from_iter(
        (0..get_stores(backend).map_or(1, |_| 2))
            .map(|_| provider.start_node(backend.node_builder())),
    );
    let (billing_client, node) = (nodes[0].api_client(), nodes.last().unwrap());
    let update_owner = |patch: Value| {
        let owner = billing_client
            .patch("/api/v1/owners/ann", &patch)
            .expect_status(200)
            .json();
        wait_for_change_log(&nodes);
        (owner["plan"].clone(), owner["suspended"].clone())
    };
    let key = billing_client
        .post("/api/v1/keys", &json!({ "owner": "ann", "role": "write" }))
        .json();
    let clients = [
        signer.make_client(node, json!({})),
        node.api_client().with_api_key(key["key"].as_str().unwrap()),
    ];
    let link = json!({ "url": make_target("more") });

    billing_client
        .send_json("PUT", "/api/v1/plans/free", &json!({ "maxLinks": 1 }))
        .unwrap()
        .expect_status(200);
    assert_eq!(
        update_owner(json!({ "plan": "free" })),
        (json!("free"), json!(false))
    );
    let code = clients[0].create_link(&make_target("one"));
    assert!(assert_problem(clients[0].post(URLS_PATH, &link), 403, None).contains("plan"));

    assert_eq!(
        update_owner(json!({ "suspended": true })),
        (json!("free"), json!(true))
    );
    for client in clients
        .iter()
        .chain([&signer.make_client(node, json!({ "jti": "new" }))])
    {
        assert!(
            assert_problem(client.get(&make_link_path(&code)), 403, None).contains("suspended")
        );
        assert!(assert_problem(client.post(URLS_PATH, &link), 403, None).contains("suspended"));
    }
    assert_redirects_to(node, &code, &make_target("one"));
    signer
        .make_client(node, json!({ "sub": "bob" }))
        .create_link(&make_target("bob"));

    assert_eq!(
        update_owner(json!({ "plan": null })),
        (json!(null), json!(true))
    );
    assert_eq!(
        update_owner(json!({ "suspended": false })),
        (json!(null), json!(false))
    );
    clients[0].post(URLS_PATH, &link).expect_status(201);
    clients[1].post(URLS_PATH, &link).expect_status(200);
    assert_problem(
        billing_client.patch("/api/v1/owners/admin", &json!({ "suspended": true })),
        400,
        Some("owner"),
    );
}
