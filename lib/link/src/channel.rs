//! A session after its handshake: messages that arrive secret, whole, once and in order, or fail.
//!
//! Each direction has its own key and counts its frames, so a frame that is dropped, repeated or
//! reordered fails to authenticate.

use bartizan_abi::mailbox::Frame;
use bartizan_abi::wire::MAX_MESSAGE;
use noise_protocol::CipherState;

use crate::suite::{AesGcm, TAG};
use crate::{Error, FrameBuffer};

/// One end of an authenticated session.
pub struct Channel {
    pub(crate) sending: CipherState<AesGcm>,
    pub(crate) receiving: CipherState<AesGcm>,
}

impl Channel {
    /// Encrypts `message`. The peer must get every sealed frame, or it refuses all later ones.
    ///
    /// # Panics
    ///
    /// If `message` is longer than [`MAX_MESSAGE`].
    pub fn seal<'a>(&mut self, message: &[u8], out: &'a mut FrameBuffer) -> Frame<'a> {
        let sealed = &mut out[..message.len() + TAG];
        self.sending.encrypt(message, sealed);
        Frame::new(sealed).expect("it has a tag and fits a frame buffer")
    }

    /// Decrypts the peer's next frame.
    pub fn open<'a>(
        &mut self,
        frame: Frame<'_>,
        out: &'a mut [u8; MAX_MESSAGE],
    ) -> Result<&'a [u8], Error> {
        let length = frame.bytes().len().checked_sub(TAG);
        let message = &mut out[..length.ok_or(Error::Malformed)?];
        self.receiving
            .decrypt(frame.bytes(), message)
            .map_err(|()| Error::Forged)?;
        Ok(message)
    }
}
