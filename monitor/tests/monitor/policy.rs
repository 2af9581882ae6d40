//! Only a sound policy reaches the hypervisor, and the audit log hides nothing.

use bartizan_abi::call::Error;
use bartizan_abi::policy::{AUDIT_REPORT, MAX_LINE, MAX_TABLE, Outcome, Piece};
use bartizan_abi::signed::{FORMAT, Header, MAGIC, purpose};
use bartizan_abi::wire::Report;
use ed25519_dalek::{Signer, SigningKey};
use zerocopy::IntoBytes;

use crate::rig::{Rig, config};
use crate::{BLOCKED, PERIOD};

const OURS: [u8; 32] = [1; 32];
const BOOT_VERSION: u64 = 5;

fn public(secret: &[u8; 32]) -> [u8; 32] {
    SigningKey::from_bytes(secret).verifying_key().to_bytes()
}

fn signed(secret: &[u8; 32], purpose: u32, version: u64, body: &[u8]) -> Vec<u8> {
    let header = Header {
        magic: MAGIC,
        format: FORMAT.into(),
        purpose: purpose.into(),
        version: version.into(),
        signer: public(secret),
    };
    let mut file = [header.as_bytes(), body].concat();
    file.extend(SigningKey::from_bytes(secret).sign(&file).to_bytes());
    file
}

fn policy(version: u64, table: &[u8]) -> Vec<u8> {
    signed(&OURS, purpose::POLICY, version, table)
}

fn keyed() -> Rig {
    let mut config = config();
    config.policy_key = public(&OURS);
    config.policy_version = BOOT_VERSION;
    Rig::configured(config)
}

fn deliver<'a>(rig: &mut Rig, pieces: impl IntoIterator<Item = Piece<'a>>) -> (u32, Outcome) {
    let datagrams = pieces
        .into_iter()
        .map(|piece| piece.encode(&mut [0; _]).to_vec());
    rig.platform.inbox.extend(datagrams);
    Outcome::decode(&rig.next_datagram()).unwrap()
}

fn load(rig: &mut Rig, file: &[u8]) -> Outcome {
    deliver(rig, Piece::all(7, file)).1
}

#[test]
fn the_longest_policy_arrives_whole_and_only_once() {
    let mut rig = keyed();
    let table = Vec::from_iter((0..MAX_TABLE).map(|n| (n % 251) as u8));
    assert_eq!(load(&mut rig, &policy(9, &table)), Outcome::LOADED);
    for replayed in [9, 8] {
        assert_eq!(
            load(&mut rig, &policy(replayed, b"old")),
            Outcome::NOT_NEWER
        );
    }
    assert!(rig.platform.policies == [(table, 9)]);
}

#[test]
fn each_unsound_file_is_refused_with_its_reason() {
    let mut rig = keyed();
    let good = policy(6, b"table");
    let flipped = |index: usize| {
        let mut file = good.clone();
        file[index] ^= 1;
        file
    };
    let mut forged = signed(&[2; 32], purpose::POLICY, 6, b"table");
    let stranger = forged.clone();
    forged[..size_of::<Header>()].copy_from_slice(&good[..size_of::<Header>()]);
    for (file, outcome) in [
        (b"allow a b:c d;".to_vec(), Outcome::NOT_SIGNED),
        (
            signed(&OURS, purpose::POLICY + 1, 6, b"table"),
            Outcome::NOT_SIGNED,
        ),
        (policy(6, &vec![0; MAX_TABLE + 1]), Outcome::NOT_SIGNED),
        (stranger, Outcome::WRONG_KEY),
        (forged, Outcome::ALTERED),
        (
            flipped(std::mem::offset_of!(Header, version)),
            Outcome::ALTERED,
        ),
        (flipped(size_of::<Header>()), Outcome::ALTERED),
        (good[..good.len() - 1].to_vec(), Outcome::ALTERED),
        (policy(BOOT_VERSION, b"table"), Outcome::NOT_NEWER),
    ] {
        assert_eq!(load(&mut rig, &file), outcome);
    }
    assert_eq!(rig.platform.policies, []);
    assert_eq!(rig.heartbeat().finding, None);
    assert_eq!(load(&mut Rig::booted(), &good), Outcome::NO_KEY);
}

#[test]
fn a_policy_that_the_hypervisor_refuses_spends_no_version() {
    let mut rig = keyed();
    for (said, told) in [
        (Ok(Outcome::MISSING_TYPE), Outcome::MISSING_TYPE),
        (Err(Error::Denied), Outcome::DENIED),
    ] {
        rig.platform.refusal = Some(said);
        assert_eq!(load(&mut rig, &policy(u64::MAX, b"table")), told);
    }
    assert_eq!(load(&mut rig, &policy(6, b"table")), Outcome::LOADED);
}

#[test]
fn pieces_that_are_lost_or_mixed_load_nothing_and_spoil_no_later_file() {
    let mut rig = keyed();
    let file = policy(6, &[3; 3 * Piece::MAX]);
    let [one, other] = [1, 2].map(|tag| Vec::from_iter(Piece::all(tag, &file)));
    assert_eq!(
        deliver(&mut rig, [one[0], one[2], one[3]]),
        (1, Outcome::INTERRUPTED)
    );
    let wild = Piece {
        offset: u32::MAX,
        ..one[1]
    };
    assert_eq!(deliver(&mut rig, [one[0], wild]), (1, Outcome::INTERRUPTED));
    let mixed = [one[0], other[0], one[1], other[1], one[2], other[2], one[3]];
    assert_eq!(deliver(&mut rig, mixed), (1, Outcome::INTERRUPTED));
    assert_eq!(rig.platform.policies, []);
    assert_eq!(deliver(&mut rig, [other[3]]), (2, Outcome::LOADED));
}

#[test]
fn an_endless_audit_log_gets_one_frame_for_each_challenge_and_hides_no_finding() {
    let mut rig = Rig::watching();
    rig.platform.audit = Some("x".repeat(MAX_LINE));
    assert_eq!(rig.heartbeat().finding, None);
    assert_eq!(rig.next_report(), Report::Unknown(AUDIT_REPORT));
    rig.run_for(2 * PERIOD);
    assert!(rig.platform.sent.is_empty());
    rig.platform.alarms.push_back(BLOCKED);
    assert!(matches!(rig.next_report(), Report::Alert(status) if status.finding == Some(BLOCKED)));
}
