//! A per-test certificate authority and the certificates that it signs.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use tempfile::TempDir;

use super::{find_program, run_command};

const OPENSSL_CONFIG: &str = "
[req]
distinguished_name = name
[name]
[authority]
basicConstraints = critical, CA:TRUE
subjectAltName = DNS:localhost
[leaf]
basicConstraints = CA:FALSE
subjectAltName = DNS:localhost
[common_name]
basicConstraints = CA:FALSE
[address]
basicConstraints = CA:FALSE
subjectAltName = IP:127.0.0.1
";

/// Certificates and keys by name. `ca` (self-signed), `server` and `client` (for the user `carom`)
/// are valid for `localhost` but not for `127.0.0.1`. `address` is valid only for `127.0.0.1`.
/// `bare` has no X.509 extensions. `common_name` has the CN `carom` and no `subjectAltName`.
pub struct Certificates(TempDir);

impl Certificates {
    pub fn generate() -> Self {
        let certificates = Self(TempDir::with_prefix("carom-").unwrap());
        fs::write(certificates.0.path().join("config"), OPENSSL_CONFIG).unwrap();
        for (serial, name) in ["ca", "server", "client", "bare", "address", "common_name"]
            .into_iter()
            .enumerate()
        {
            certificates.run_openssl(&format!(
                "ecparam -genkey -name prime256v1 -noout -out {name}.key"
            ));
            let request = format!("req -new -sha256 -config config -key {name}.key");
            if name == "ca" {
                certificates.run_openssl(&format!(
                    "{request} -subj /CN=authority -x509 -extensions authority -out ca.crt"
                ));
            } else {
                certificates.run_openssl(&format!("{request} -subj /CN=carom -out request"));
                let extensions = match name {
                    "bare" => "",
                    "common_name" => "-extfile config -extensions common_name",
                    "address" => "-extfile config -extensions address",
                    _ => "-extfile config -extensions leaf",
                };
                certificates.run_openssl(&format!(
                    "x509 -req -sha256 -in request -CA ca.crt -CAkey ca.key -set_serial {serial} \
                     {extensions} -out {name}.crt"
                ));
            }
        }
        certificates
    }

    pub fn certificate_path(&self, name: &str) -> PathBuf {
        self.0.path().join(format!("{name}.crt"))
    }

    pub fn key_path(&self, name: &str) -> PathBuf {
        self.0.path().join(format!("{name}.key"))
    }

    fn run_openssl(&self, arguments: &str) {
        let mut command = Command::new(find_program("openssl", "openssl"));
        run_command(
            command
                .current_dir(&self.0)
                .args(arguments.split_whitespace()),
        );
    }
}
