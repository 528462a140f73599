//! Writes handovers, and decides what to make of those that come back through a client.

use std::net::{IpAddr, SocketAddr};

use base64::Engine as _;
use base64::engine::general_purpose::URL_SAFE_NO_PAD as BASE64;
use jumar_actors::blocks::keys;
use jumar_actors::{BundleKey, Claim, Request};
use jumar_devices::sampling::Tokens;
use ring::hmac;
use serde_json::json;

use super::wire::{derive, random};
use crate::{Handover, Secret};

pub(super) struct Notary {
    /// The cluster's; empty if there is none.
    key: String,
    /// The same in every engine whose pages mean the same.
    engine_id: String,
    /// The same in every engine that also makes the same of a picture.
    sight_id: String,
}

impl Notary {
    pub(super) fn new(key: Option<&Secret>, engine_id: String, sight_id: String) -> Self {
        let key = key.filter(|key| !key.is_blank()).map(|key| key.0.clone()).unwrap_or_default();
        Self { key, engine_id, sight_id }
    }

    /// A handover with a new secret, for bundles that will wait at `address`.
    pub(super) fn issue(&self, address: SocketAddr) -> Handover {
        let mut handover = Handover {
            host: address.ip().to_string(),
            port: address.port(),
            engine_id: self.engine_id.clone(),
            secret: BASE64.encode(random()),
            signature: String::new(),
        };
        if !self.key.is_empty() {
            handover.signature = BASE64.encode(hmac::sign(&self.signing_key(), &statement(&handover)));
        }
        handover
    }

    /// The key of a request's bundle. Two engines get the same only if they agree in all that it is made of.
    pub(super) fn bundle_key(&self, handover: &Handover, request: &Request) -> BundleKey {
        let tokens = Tokens::new(request.prompt.clone());
        let whole = keys(&tokens, &request.pictures, request.prompt.len(), 0..1);
        let prompt = whole.fold(request.terms.realm().digest(), |before, key| key.digest(before));
        let sight_id = (!request.pictures.is_empty()).then_some(&self.sight_id);
        let parts = json!(["bundle", self.engine_id, sight_id, handover.secret, prompt.0]).to_string();
        BundleKey(derive(self.key.as_bytes(), &[parts.as_bytes()]))
    }

    /// Where a request's bundle may be fetched, or why it may not. Nothing is looked up or dialled here.
    pub(super) fn claim(&self, handover: &Handover, request: &Request) -> Result<Claim, &'static str> {
        if handover.secret.is_empty() {
            return Err("it has no secret, so no Jumar server wrote it");
        }
        let host: IpAddr = handover.host.parse().map_err(|_| "its host is no IP address")?;
        let trusted = !self.key.is_empty();
        if trusted {
            let signature = BASE64.decode(&handover.signature).unwrap_or_default();
            hmac::verify(&self.signing_key(), &statement(handover), &signature)
                .map_err(|_| "it is not signed with this server's JUMAR_CLUSTER_KEY")?;
        } else if !host.to_canonical().is_loopback() {
            return Err("its host is not on loopback, and this server has no JUMAR_CLUSTER_KEY to check it with");
        }
        if handover.engine_id != self.engine_id {
            return Err("the servers differ in their model, weights, draft model, cache type or version of Jumar");
        }
        Ok(Claim { peer: SocketAddr::new(host, handover.port), key: self.bundle_key(handover, request), trusted })
    }

    fn signing_key(&self) -> hmac::Key {
        hmac::Key::new(hmac::HMAC_SHA256, self.key.as_bytes())
    }
}

fn statement(Handover { host, port, engine_id, secret, signature: _ }: &Handover) -> Vec<u8> {
    json!(["handover", host, port, engine_id, secret]).to_string().into_bytes()
}

#[cfg(test)]
mod tests {
    use jumar_actors::Salt;
    use jumar_devices::sampling::Params;
    use jumar_devices::{Digest, Picture, Placed};

    use super::*;

    fn notary(key: Option<&str>, engine_id: &str) -> Notary {
        Notary::new(key.map(Secret::from).as_ref(), engine_id.to_owned(), String::new())
    }

    fn request() -> Request {
        Request::plain([1, 2, 3], Params::default(), 1)
    }

    /// Whether a server with the key `taker` would dial, and then trust, what one with the key `giver` wrote.
    fn verdict(giver: Option<&str>, taker: Option<&str>, address: &str, forge: fn(&mut Handover)) -> Option<bool> {
        let mut handover = notary(giver, "model").issue(address.parse().unwrap());
        forge(&mut handover);
        notary(taker, "model").claim(&handover, &request()).ok().map(|claim| claim.trusted)
    }

    #[test]
    fn without_a_key_only_loopback_is_dialled_and_never_trusted() {
        for key in [None, Some(""), Some(" ")] {
            for address in ["127.0.0.1:9", "127.8.0.1:9", "[::1]:9", "[::ffff:127.0.0.1]:9"] {
                assert_eq!(verdict(key, key, address, |_| {}), Some(false), "{address}");
            }
            for address in ["192.0.2.1:9", "0.0.0.0:9", "[::]:9", "[::ffff:192.0.2.1]:9", "[2001:db8::1]:9"] {
                assert_eq!(verdict(key, key, address, |_| {}), None, "{address}");
                assert_eq!(verdict(Some("key"), key, address, |_| {}), None, "{address}");
            }
        }
        assert_eq!(verdict(None, None, "127.0.0.1:9", |handover| handover.host = "localhost".into()), None);
    }

    #[test]
    fn with_a_key_only_what_it_has_signed_is_dialled() {
        let forgeries: [fn(&mut Handover); 5] = [
            |handover| handover.host = "127.0.0.2".into(),
            |handover| handover.port += 1,
            |handover| handover.secret.push('A'),
            |handover| handover.signature.clear(),
            |handover| handover.signature = "?".into(),
        ];
        for address in ["192.0.2.1:9", "127.0.0.1:9"] {
            assert_eq!(verdict(Some("key"), Some("key"), address, |_| {}), Some(true));
            assert_eq!([None, Some("other")].map(|key| verdict(key, Some("key"), address, |_| {})), [None; 2]);
            assert_eq!(forgeries.map(|forge| verdict(Some("key"), Some("key"), address, forge)), [None; 5]);
        }
    }

    #[test]
    fn a_bundle_key_needs_the_cluster_key_the_model_the_secret_the_prompt_and_its_salt() {
        let own = notary(Some("key"), "model");
        let [handover, another] = [(); 2].map(|()| own.issue("127.0.0.1:9".parse().unwrap()));
        let key = own.bundle_key(&handover, &request());
        assert_eq!(notary(Some("key"), "model").claim(&handover, &request()).unwrap().key, key);
        assert!(notary(Some("key"), "other").claim(&handover, &request()).unwrap_err().contains("model"));

        let mut salted = request();
        salted.terms.cache_salt = Some(Salt([0; 32]));
        let others = [
            notary(None, "model").bundle_key(&handover, &request()),
            notary(Some("key"), "other").bundle_key(&handover, &request()),
            own.bundle_key(&another, &request()),
            own.bundle_key(&handover, &Request::plain([1, 2, 4], Params::default(), 1)),
            own.bundle_key(&handover, &salted),
        ];
        assert!(!others.contains(&key));
    }

    #[test]
    fn towers_must_agree_only_for_a_prompt_with_pictures() {
        let notaries = ["one", "other"].map(|tower| Notary::new(None, "model".into(), tower.into()));
        let handover = notaries[0].issue("127.0.0.1:9".parse().unwrap());
        let picture = Picture { digest: Digest([1; 32]), width: 1, height: 1, tile: 1, frames: Vec::new() };
        let showing = Request { pictures: [Placed { position: 1, picture: picture.into() }].into(), ..request() };
        let agree = |request: &Request| {
            notaries[0].bundle_key(&handover, request) == notaries[1].bundle_key(&handover, request)
        };
        assert!(agree(&request()) && !agree(&showing));
    }
}
