//! Both sides of the Noise XK handshake.
//!
//! XK has the device prove itself last, against the proxy's fresh ephemeral key. So no recording
//! completes a handshake, and whatever goes wrong afterwards happened on the real device's link.

use bartizan_abi::identity::{Identity, Key};
use bartizan_abi::image::MAX_MONITORS;
use bartizan_abi::mailbox::Frame;
use bartizan_abi::wire::{Hello, Introduction, MAX_MESSAGE};
use noise_protocol::patterns::noise_xk;
use zerocopy::{FromBytes, IntoBytes};

use crate::suite::{AesGcm, Sha256, X25519, public_key};
use crate::{Channel, Error, FrameBuffer};

type State = noise_protocol::HandshakeState<X25519, AesGcm, Sha256>;

/// The device's side, waiting for the proxy's response.
pub struct Initiator(State);

impl Initiator {
    /// Makes the first frame. `ephemeral` must be random, and used once.
    pub fn start<'a>(
        identity: &Identity,
        ephemeral: Key,
        out: &'a mut FrameBuffer,
    ) -> Result<(Self, Frame<'a>), Error> {
        let hello = Hello::new(identity.proxy_public);
        let mut state = State::new(
            noise_xk(),
            true,
            hello.as_bytes(),
            Some(identity.device_secret),
            Some(ephemeral),
            Some(identity.proxy_public),
            None,
        );
        let frame = write(&mut state, hello.as_bytes(), &[], out)?;
        Ok((Self(state), frame))
    }

    /// Checks the proxy's response, and makes the last frame.
    pub fn finish<'a>(
        mut self,
        response: Frame<'_>,
        introduction: &Introduction,
        out: &'a mut FrameBuffer,
    ) -> Result<(Channel, Frame<'a>), Error> {
        read(&mut self.0, response.bytes(), &mut [0; _])?;
        let frame = write(&mut self.0, &[], introduction.as_bytes(), out)?;
        let (sending, receiving) = self.0.get_ciphers();
        Ok((Channel { sending, receiving }, frame))
    }
}

/// Who is at the other end of a connection.
#[derive(Clone, Copy, Debug)]
pub struct Peer {
    /// The public key that it has proved to be its own. Anyone can make a key: the caller decides
    /// whether this one is a device's.
    pub key: Key,
    /// What it says of itself.
    pub introduction: Introduction,
}

/// The proxy's side, waiting for the last frame. The peer is still a stranger.
pub struct Responder(State);

impl Responder {
    /// Answers a first frame. `ephemeral` must be random, and used once.
    pub fn start<'a>(
        proxy_secret: &Key,
        ephemeral: Key,
        first: Frame<'_>,
        out: &'a mut FrameBuffer,
    ) -> Result<(Self, Frame<'a>), Error> {
        let (hello, noise) = Hello::read_from_prefix(first.bytes()).or(Err(Error::Malformed))?;
        hello
            .check()
            .map_err(|version| version.map_or(Error::Malformed, Error::Version))?;
        if hello.proxy_public != public_key(proxy_secret) {
            return Err(Error::WrongProxy);
        }
        let mut state = State::new(
            noise_xk(),
            false,
            hello.as_bytes(),
            Some(*proxy_secret),
            Some(ephemeral),
            None,
            None,
        );
        read(&mut state, noise, &mut [0; _])?;
        let frame = write(&mut state, &[], &[], out)?;
        Ok((Self(state), frame))
    }

    /// Checks the last frame. A peer that does not introduce itself is a sole monitor.
    pub fn finish(mut self, last: Frame<'_>) -> Result<(Channel, Peer), Error> {
        let introduction = match read(&mut self.0, last.bytes(), &mut [0; _])? {
            [] => Introduction::SOLE,
            payload => {
                Introduction::read_from_prefix(payload)
                    .or(Err(Error::Malformed))?
                    .0
            }
        };
        if introduction.index >= introduction.count
            || usize::from(introduction.count) > MAX_MONITORS
        {
            return Err(Error::Malformed);
        }
        let key = self.0.get_rs().ok_or(Error::Forged)?;
        let (receiving, sending) = self.0.get_ciphers();
        Ok((Channel { sending, receiving }, Peer { key, introduction }))
    }
}

/// Makes a frame of `prefix` and the next handshake message.
fn write<'a>(
    state: &mut State,
    prefix: &[u8],
    payload: &[u8],
    out: &'a mut FrameBuffer,
) -> Result<Frame<'a>, Error> {
    let frame = &mut out[..prefix.len() + payload.len() + state.get_next_message_overhead()];
    let (head, message) = frame.split_at_mut(prefix.len());
    head.copy_from_slice(prefix);
    state
        .write_message(payload, message)
        .or(Err(Error::Forged))?;
    Frame::new(frame).ok_or(Error::Malformed)
}

/// Takes the next handshake message, and returns its payload.
fn read<'a>(
    state: &mut State,
    message: &[u8],
    out: &'a mut [u8; MAX_MESSAGE],
) -> Result<&'a [u8], Error> {
    let length = message.len().checked_sub(state.get_next_message_overhead());
    let payload = &mut out[..length.ok_or(Error::Malformed)?];
    state
        .read_message(message, payload)
        .or(Err(Error::Forged))?;
    Ok(payload)
}
