//! Using the hypervisor as a security server, for classes that the policy defines for this domain.

use bartizan_abi::call;
use bartizan_abi::control::{Refusal, Request, VERSION};
use bartizan_abi::policy::{Answer, Names, Question, Status, operation};
use zerocopy::{FromBytes, IntoBytes};

use crate::control::{Control, Error};

impl Control {
    /// The policy's version, and the caches' counters.
    pub fn policy_status(&mut self) -> Result<Status, Error> {
        self.policy_request(operation::STATUS, &[])
    }

    /// Numbers a source, a target, a class and a permission, for [`Self::decide`].
    pub fn resolve(&mut self, names: [&str; 4]) -> Result<Question, Error> {
        let names = Names::new(names).ok_or(Error::Refused(Refusal::UnknownName))?;
        self.policy_request(operation::RESOLVE, names.as_bytes())
    }

    /// What the policy says. After [`Refusal::Stale`], resolve the names again.
    pub fn decide(&mut self, question: &Question) -> Result<Answer, Error> {
        self.policy_request(operation::DECIDE, question.as_bytes())
    }

    fn policy_request<T: FromBytes>(&mut self, operation: u16, data: &[u8]) -> Result<T, Error> {
        let request = Request {
            version: VERSION,
            operation,
            ..Request::default()
        };
        let reply = T::read_from_prefix(self.request(&request, data)?).map(|(value, _)| value);
        reply.map_err(|_| Error::Call(call::Error::Invalid))
    }
}
