//! Fetches evidence: one quote, and then the measurement list up to where that quote ends.
//!
//! Attestations and exports both use this. It checks only the form of what comes, bounds its
//! length, and never asks twice for the same bytes.

use bartizan_abi::management::{ManagementRequest, ManagementResponse};
use bartizan_abi::wire::Nonce;
use bartizan_attestation::{Evidence, Failure};
use bartizan_quote::Quote;

/// The longest list that is fetched: the most that a system file can ask for.
const MAX_LIST: u64 = 256 << 20;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the response to a request for a quote is no quote")]
    NotAQuote,
    #[error("the response to a request for entries has no entries")]
    NotEntries,
    #[error("the quote covers a list of {0} bytes, and the most is {MAX_LIST}")]
    ListTooLong(u64),
    #[error("{0}")]
    Invalid(Box<Failure>),
}

pub struct Fetch {
    nonce: Nonce,
    /// Set once the quote has come.
    quoted: Option<Evidence>,
}

/// What one response has brought.
pub struct Piece<'a> {
    /// The list's next bytes.
    pub bytes: &'a [u8],
    /// Set if those are the last that the quote covers.
    pub complete: Option<Evidence>,
}

impl Fetch {
    pub fn new(nonce: Nonce) -> Self {
        Self {
            nonce,
            quoted: None,
        }
    }

    /// The request to send when the caller has `fetched` so many bytes of the list.
    pub fn next_request(&self, fetched: u64) -> ManagementRequest {
        match self.quoted {
            None => ManagementRequest::Quote(self.nonce),
            Some(_) => ManagementRequest::Fetch(fetched),
        }
    }

    /// Takes the response to that request.
    pub fn take_response<'a>(
        &mut self,
        response: ManagementResponse<'a>,
        fetched: u64,
    ) -> Result<Piece<'a>, Error> {
        let (evidence, bytes) = match (self.quoted, response) {
            (None, _) => (self.take_quote(response)?, &[][..]),
            // The device has signed for more than it has.
            (Some(_), ManagementResponse::Entries([])) => {
                return Err(Error::Invalid(Failure::Altered.into()));
            }
            (Some(evidence), ManagementResponse::Entries(bytes)) => (evidence, bytes),
            (Some(_), _) => return Err(Error::NotEntries),
        };
        // The list may have grown since the quote.
        let wanted = evidence.state.bytes.saturating_sub(fetched) as usize;
        Ok(Piece {
            bytes: &bytes[..bytes.len().min(wanted)],
            complete: (bytes.len() >= wanted).then_some(evidence),
        })
    }

    fn take_quote(&mut self, response: ManagementResponse<'_>) -> Result<Evidence, Error> {
        let ManagementResponse::Quote(state, message, signature) = response else {
            return Err(Error::NotAQuote);
        };
        if state.bytes > MAX_LIST {
            return Err(Error::ListTooLong(state.bytes));
        }
        let quote = Quote::new(message, signature)
            .map_err(|error| Error::Invalid(Box::new(error.into())))?;
        let nonce = self.nonce;
        Ok(*self.quoted.insert(Evidence {
            nonce,
            state,
            quote,
        }))
    }
}

#[cfg(test)]
mod tests {
    use bartizan_abi::measure::State;
    use bartizan_quote::Signer;

    use super::*;

    /// A fetch that has been given a quote over a list of so many `bytes`.
    fn quoted(bytes: u64) -> Result<Fetch, Error> {
        let state = State {
            bytes,
            ..State::default()
        };
        let quote = Signer::new(&[1; _]).quote(&state, &[2; _], 0);
        let mut fetch = Fetch::new([2; _]);
        fetch.take_response(
            ManagementResponse::Quote(state, &quote.message, quote.signature),
            0,
        )?;
        Ok(fetch)
    }

    #[test]
    fn a_fetch_ends_where_its_quote_does() -> Result<(), Error> {
        let mut fetch = quoted(5)?;
        let first = fetch.take_response(ManagementResponse::Entries(b"abc"), 0)?;
        assert!(first.bytes == b"abc" && first.complete.is_none());
        assert_eq!(fetch.next_request(3), ManagementRequest::Fetch(3));
        let last = fetch.take_response(ManagementResponse::Entries(b"defg"), 3)?;
        assert!(last.bytes == b"de" && last.complete.is_some());
        Ok(())
    }

    #[test]
    fn each_wrong_response_has_an_error_of_its_own() -> Result<(), Error> {
        let error = |mut fetch: Fetch, response| fetch.take_response(response, 0).err();
        let early = error(Fetch::new([2; _]), ManagementResponse::Entries(b"abc"));
        assert!(matches!(early, Some(Error::NotAQuote)));
        let other = error(quoted(5)?, ManagementResponse::Released(0));
        assert!(matches!(other, Some(Error::NotEntries)));
        let empty = error(quoted(5)?, ManagementResponse::Entries(&[]));
        assert!(matches!(empty, Some(Error::Invalid(_))));
        assert!(quoted(MAX_LIST).is_ok());
        assert!(matches!(quoted(MAX_LIST + 1), Err(Error::ListTooLong(_))));
        Ok(())
    }
}
