//! Both ends of the link against `snow`, a separate implementation of Noise.

use bartizan_abi::detail::Detail;
use bartizan_abi::identity::{Identity, Key};
use bartizan_abi::mailbox::{Frame, ToAgent, ToMonitor};
use bartizan_abi::wire::{self, Finding, Report, Request, Source, Status};
use bartizan_link::{DeviceLink, Error, Initiator, Responder, public_key};

const DEVICE_SECRET: Key = [1; 32];
const PROXY_SECRET: Key = [2; 32];
const SEED: &[u8; 32] = b"thirty-two bytes for these tests";
const TAG: u32 = 7;
const TAMPERED: Status = Status {
    finding: Some(Finding {
        source: Source::KERNEL_CODE,
        address: 0x4100_0123,
    }),
    detail: Detail::NONE,
    reference: true,
    check_age_ms: Some(40),
    generation: 1,
    payload_version: 1,
};

fn identity() -> Identity {
    Identity {
        device_secret: DEVICE_SECRET,
        proxy_public: public_key(&PROXY_SECRET),
        fleet_key: [0; _],
        route: bartizan_abi::route::Route::LINK,
    }
}

fn hello() -> Vec<u8> {
    [&b"BZHB\x01\0"[..], &public_key(&PROXY_SECRET)].concat()
}

fn frame(bytes: &[u8]) -> Frame<'_> {
    Frame::new(bytes).unwrap()
}

/// What `write` puts in a buffer.
fn written(write: impl FnOnce(&mut [u8]) -> Result<usize, snow::Error>) -> Vec<u8> {
    let mut buffer = [0; wire::MAX_FRAME];
    let length = write(&mut buffer).unwrap();
    buffer[..length].to_vec()
}

/// The frame that the device answers with, or `None` if it asks for the connection to be closed.
fn deliver(device: &mut DeviceLink, datagram: ToMonitor<'_>) -> Option<Vec<u8>> {
    match ToAgent::decode(device.handle(datagram, &TAMPERED, &mut [0; _]).unwrap()).unwrap() {
        ToAgent::Frame(_, frame) => Some(frame.bytes().to_vec()),
        ToAgent::Close(_) => None,
        other => panic!("{other:?}"),
    }
}

/// A device in session with a proxy made of `snow`.
struct Pair {
    device: DeviceLink,
    proxy: snow::TransportState,
    /// The proxy's part of the handshake.
    answer: Vec<u8>,
}

impl Pair {
    fn new() -> Self {
        let mut device = DeviceLink::new(&identity(), SEED).unwrap();
        let hello = hello();
        let builder = snow::Builder::new(wire::NOISE.parse().unwrap())
            .prologue(&hello)
            .unwrap();
        let mut proxy = builder
            .local_private_key(&PROXY_SECRET)
            .unwrap()
            .build_responder()
            .unwrap();

        let first = deliver(&mut device, ToMonitor::Opened(TAG)).unwrap();
        proxy
            .read_message(first.strip_prefix(&hello[..]).unwrap(), &mut [])
            .unwrap();
        let answer = written(|out| proxy.write_message(b"from a later release", out));
        let last = deliver(&mut device, ToMonitor::Frame(TAG, frame(&answer))).unwrap();
        let introduction = written(|out| proxy.read_message(&last, out));
        assert_eq!(introduction[..8], [0, 1, 0, 0, 0, 0, 0, 0]);
        assert_eq!(
            proxy.get_remote_static().unwrap(),
            public_key(&DEVICE_SECRET)
        );
        let proxy = proxy.into_transport_mode().unwrap();
        Self {
            device,
            proxy,
            answer,
        }
    }

    fn seal(&mut self, request: Request) -> Vec<u8> {
        written(|out| self.proxy.write_message(request.encode(&mut [0; _]), out))
    }

    fn open(&mut self, sealed: &[u8]) -> Report {
        Report::decode(&written(|out| self.proxy.read_message(sealed, out))).unwrap()
    }

    fn send(&mut self, sealed: &[u8]) -> Option<Report> {
        let answer = deliver(&mut self.device, ToMonitor::Frame(TAG, frame(sealed)))?;
        Some(self.open(&answer))
    }

    fn assert_answers(&mut self, nonce: u8) {
        let challenge = self.seal(Request::Challenge([nonce; 32]));
        assert_eq!(
            self.send(&challenge),
            Some(Report::Reply([nonce; 32], TAMPERED))
        );
    }
}

#[test]
fn the_device_answers_a_standard_responder() {
    let mut pair = Pair::new();
    (0..3).for_each(|nonce| pair.assert_answers(nonce));
}

#[test]
fn the_proxy_answers_a_standard_initiator() {
    let hello = hello();
    let proxy_public = public_key(&PROXY_SECRET);
    let builder = snow::Builder::new(wire::NOISE.parse().unwrap())
        .prologue(&hello)
        .unwrap();
    let builder = builder.local_private_key(&DEVICE_SECRET).unwrap();
    let mut device = builder
        .remote_public_key(&proxy_public)
        .unwrap()
        .build_initiator()
        .unwrap();

    let first = [hello.clone(), written(|out| device.write_message(&[], out))].concat();
    let mut out = [0; _];
    let (responder, answer) =
        Responder::start(&PROXY_SECRET, [3; 32], frame(&first), &mut out).unwrap();
    device.read_message(answer.bytes(), &mut []).unwrap();
    let last = written(|out| device.write_message(&[], out));
    let (mut channel, peer) = responder.finish(frame(&last)).unwrap();
    assert_eq!(peer.key, public_key(&DEVICE_SECRET));

    let mut device = device.into_transport_mode().unwrap();
    for message in [&b"short"[..], &[5; wire::MAX_MESSAGE]] {
        let sealed = channel.seal(message, &mut out);
        assert_eq!(
            written(|out| device.read_message(sealed.bytes(), out)),
            message
        );
        let sealed = written(|out| device.write_message(message, out));
        assert_eq!(channel.open(frame(&sealed), &mut [0; _]), Ok(message));
    }
}

#[test]
fn a_tampered_challenge_is_reported_and_ends_the_session() {
    let tamperings: [fn(&mut Pair) -> Vec<u8>; 4] = [
        |pair| {
            pair.seal(Request::Unknown(9))
                .iter()
                .map(|byte| byte ^ 1)
                .collect()
        },
        |pair| pair.seal(Request::Unknown(9))[..3].to_vec(),
        |pair| [0, 1].map(|_| pair.seal(Request::Unknown(9)))[1].clone(),
        |pair| {
            let challenge = pair.seal(Request::Challenge([0; 32]));
            pair.send(&challenge);
            challenge
        },
    ];
    for tamper in tamperings {
        let mut pair = Pair::new();
        let bad = tamper(&mut pair);
        assert_eq!(pair.send(&bad), Some(Report::Rejected(TAMPERED)));
        let next = pair.seal(Request::Challenge([1; 32]));
        assert_eq!(pair.send(&next), None);
    }
}

#[test]
fn a_request_from_a_later_release_keeps_the_session() {
    let mut pair = Pair::new();
    let request = pair.seal(Request::Unknown(77));
    assert_eq!(pair.send(&request), Some(Report::Unsupported(77, TAMPERED)));
    pair.assert_answers(1);
}

#[test]
fn leftovers_of_an_old_connection_keep_the_session() {
    let mut pair = Pair::new();
    assert_eq!(
        deliver(&mut pair.device, ToMonitor::Frame(TAG - 1, frame(b"old"))),
        None
    );
    assert_eq!(
        pair.device
            .handle(ToMonitor::Closed(TAG - 1), &TAMPERED, &mut [0; _]),
        None
    );
    pair.assert_answers(1);
}

#[test]
fn a_finding_is_announced_once() {
    let mut pair = Pair::new();
    let mut out = [0; _];
    assert_eq!(pair.device.alert(&Status::default(), &mut out), None);
    let datagram = pair.device.alert(&TAMPERED, &mut out).unwrap();
    let Some(ToAgent::Frame(TAG, alert)) = ToAgent::decode(datagram) else {
        panic!("{datagram:?}");
    };
    assert_eq!(pair.open(alert.bytes()), Report::Alert(TAMPERED));
    pair.assert_answers(1);
    assert_eq!(pair.device.alert(&TAMPERED, &mut out), None);
}

#[test]
fn a_recorded_proxy_gets_no_second_session() {
    let Pair {
        mut device, answer, ..
    } = Pair::new();
    deliver(&mut device, ToMonitor::Opened(TAG)).unwrap();
    assert_eq!(
        deliver(&mut device, ToMonitor::Frame(TAG, frame(&answer))),
        None
    );
}

#[test]
fn session_keys_depend_on_the_seed_and_need_one() {
    let first = |seed| {
        deliver(
            &mut DeviceLink::new(&identity(), seed).unwrap(),
            ToMonitor::Opened(0),
        )
    };
    assert_ne!(first(SEED), first(b"thirty-two bytes of another boot"));
    for unfilled in [[0; 32], [0xFF; 32]] {
        assert_eq!(
            DeviceLink::new(&identity(), &unfilled).err(),
            Some(Error::NoEntropy)
        );
    }
}

#[test]
fn a_damaged_first_frame_is_refused_with_its_cause() {
    let first = Initiator::start(&identity(), [3; 32], &mut [0; _])
        .unwrap()
        .1
        .bytes()
        .to_vec();
    let refusal =
        |bytes: &[u8]| Responder::start(&PROXY_SECRET, [4; 32], frame(bytes), &mut [0; _]).err();
    assert_eq!(refusal(&first), None);
    for (offset, error) in [
        (0, Error::Malformed),
        (4, Error::Version(3)),
        (6, Error::WrongProxy),
        (38, Error::Forged),
        (85, Error::Forged),
    ] {
        let mut altered = first.clone();
        altered[offset] ^= 2;
        assert_eq!(refusal(&altered), Some(error));
    }
    for length in [1, 37, 38, 85] {
        assert_eq!(refusal(&first[..length]), Some(Error::Malformed));
    }
}

#[test]
fn a_proxy_key_of_low_order_is_never_used() {
    let weak = Identity {
        proxy_public: [0; 32],
        ..identity()
    };
    assert!(Initiator::start(&weak, [3; 32], &mut [0; _]).is_err());
}
