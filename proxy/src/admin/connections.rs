//! The limit on connections. Each class has its own, so that no crowd of strangers or of slow
//! readers displaces an operator's command.

use std::sync::Mutex;

use tokio::task::{self, AbortHandle};

use crate::base::lock;

/// The most connections of one class. A further one displaces the oldest.
const MAX_CONNECTIONS: usize = 64;

#[derive(Clone, Copy, PartialEq)]
pub enum Class {
    /// It has not yet made a request that is allowed.
    Stranger,
    Reader,
    /// It has given the token, with a command.
    Operator,
}

/// Each connection's task, oldest first.
#[derive(Default)]
pub struct Connections(Mutex<Vec<(Class, AbortHandle)>>);

impl Connections {
    pub fn add(&self, class: Class, task: AbortHandle) {
        let mut all = lock(&self.0);
        all.retain(|(_, task)| !task.is_finished());
        let mut peers = (0..all.len()).filter(|&index| all[index].0 == class);
        if let Some(oldest) = peers.next()
            && 1 + peers.count() == MAX_CONNECTIONS
        {
            all.remove(oldest).1.abort();
        }
        all.push((class, task));
    }

    /// Moves the connection whose task calls this into `class`.
    pub fn promote(&self, class: Class) {
        let is_caller = |(_, task): &mut (_, AbortHandle)| task.id() == task::id();
        let caller = lock(&self.0).extract_if(.., is_caller).next();
        if let Some((_, task)) = caller {
            self.add(class, task);
        }
    }
}
