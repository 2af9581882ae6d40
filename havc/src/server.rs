//! The security server: the policy in force, which answers the caches' misses.
//!
//! A new policy is copied into a spare bank and checked there, with no lock that a miss needs. The
//! two banks then change places. Each core drops its cache when it next misses or calls
//! [`Server::refresh`], and a load is over once every core has done the latter.

use core::mem;
use core::sync::atomic::{AtomicUsize, Ordering};

use spin::RelaxStrategy;
use spin::mutex::TicketMutex;
use zerocopy::{FromBytes, IntoBytes};

use crate::audit::Record;
use crate::cache::{Cache, Key, Label, Vector};
use crate::class::{Class, Permission};
use crate::table::{self, MAX_BYTES, Name, Table, Type};

/// How many words are copied between two pauses.
const STRIDE: usize = 256;

/// Room for one policy. It may start with any bytes in it.
#[derive(FromBytes)]
#[repr(C)]
pub struct Bank {
    /// The type of each fixed label, of which there are `labels`.
    types: [Type; Label::FIXED],
    labels: usize,
    served: u64,
    version: u64,
    length: usize,
    words: [u32; MAX_BYTES / size_of::<u32>()],
}

impl Bank {
    #[inline(always)]
    fn table(&self) -> Table<'_> {
        Table::new(&self.words[..self.length]).unwrap_or_default()
    }

    fn type_of(&self, label: Label) -> Type {
        match label.0.checked_sub(Label::FIXED as u16) {
            Some(index) => Type(index),
            None if usize::from(label.0) < self.labels => self.types[usize::from(label.0)],
            None => Type(u16::MAX),
        }
    }
}

/// Why a policy was not loaded. The old one is still in force.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LoadError {
    /// It is not a table.
    Table(table::Error),
    /// Its version is not above that of the one in force.
    NotNewer,
    /// It lacks the type of that fixed label.
    MissingType(Label),
    /// Another load is under way.
    Busy,
}

/// The policy in force. `R` is how a core waits for a lock.
pub struct Server<'a, R> {
    active: TicketMutex<&'a mut Bank, R>,
    spare: TicketMutex<&'a mut Bank, R>,
    /// How many policies have been loaded. It changes only while `active` is locked.
    sequence: AtomicUsize,
}

impl<'a, R: RelaxStrategy> Server<'a, R> {
    /// A server that denies everything until its first load.
    pub fn new([active, spare]: &'a mut [Bank; 2]) -> Self {
        active.length = 0;
        active.labels = 0;
        active.served = 0;
        Self {
            active: TicketMutex::new(active),
            spare: TicketMutex::new(spare),
            sequence: AtomicUsize::new(0),
        }
    }

    /// What `source` may do to `target`. Only the core that owns `cache` may ask.
    ///
    /// A hit takes no lock.
    #[inline(always)]
    pub fn lookup(&self, cache: &Cache, source: Label, target: Label, class: Class) -> Vector {
        // The load that fetched the label has widened it already.
        self.search(cache, source.0.into(), target, class)
    }

    /// It stays a function so that its instructions can be counted.
    #[inline(never)]
    fn search(&self, cache: &Cache, source: u32, target: Label, class: Class) -> Vector {
        let key = Key::new(source, target, class);
        cache.find(key).unwrap_or_else(|| self.miss(cache, key))
    }

    #[cold]
    #[inline(never)]
    fn miss(&self, cache: &Cache, key: Key) -> Vector {
        let (source, target, class) = key.parts();
        let bank = self.active.lock();
        self.catch_up(cache, &bank);
        let source = bank.type_of(source);
        let target = bank.type_of(target);
        let vector = bank.table().decide(source, target, class).into();
        cache.insert(key, vector);
        vector
    }

    /// Drops what `cache` holds of an older policy. Its core calls this between two actions.
    #[inline(always)]
    pub fn refresh(&self, cache: &Cache) {
        if !self.is_current(cache) {
            self.refresh_stale(cache);
        }
    }

    #[cold]
    #[inline(never)]
    fn refresh_stale(&self, cache: &Cache) {
        self.catch_up(cache, &self.active.lock());
    }

    /// Whether `cache` holds nothing of an older policy. Any core may ask.
    pub fn is_current(&self, cache: &Cache) -> bool {
        cache.sequence() == self.sequence.load(Ordering::Acquire)
    }

    fn catch_up(&self, cache: &Cache, locked: &Bank) {
        if !self.is_current(cache) {
            cache.flush(self.sequence.load(Ordering::Relaxed), locked.served);
        }
    }

    /// Shows `read` the table in force and its sequence number. Misses wait meanwhile.
    pub fn with_table<T>(&self, read: impl FnOnce(Table<'_>, usize) -> T) -> T {
        let bank = self.active.lock();
        read(bank.table(), self.sequence.load(Ordering::Relaxed))
    }

    /// The version of the policy in force, if one has been loaded.
    pub fn version(&self) -> Option<u64> {
        let bank = self.active.lock();
        (bank.length > 0).then_some(bank.version)
    }

    /// The line for the log about the last decision from `cache`, if its policy has names for all of these.
    pub fn record(
        &self,
        cache: &Cache,
        source: Label,
        target: Label,
        permission: Permission,
    ) -> Option<Record> {
        // A load that has come since is not over, so the old policy is still in the spare bank.
        let active = Some(self.active.lock()).filter(|_| self.is_current(cache));
        let bank = active.unwrap_or_else(|| self.spare.lock());
        let source = bank.type_of(source);
        let target = bank.type_of(target);
        Record::new(&bank.table(), source, target, permission)
    }

    /// Puts a table of `length` bytes in force, with `labels` as the types of the fixed labels.
    ///
    /// `copy` fills a buffer from the given offset. Each byte is asked for once, and only the copy is
    /// checked. `pause` is called at short intervals, and may ask for decisions. `accepted` is called
    /// just before the table takes effect.
    pub fn load<'n>(
        &self,
        labels: impl IntoIterator<Item = &'n [u8; Name::MAX]>,
        (version, length): (u64, usize),
        mut copy: impl FnMut(usize, &mut [u8]),
        mut pause: impl FnMut(),
        accepted: impl FnOnce(),
    ) -> Result<(), LoadError> {
        let mut spare = self.spare.try_lock().ok_or(LoadError::Busy)?;
        let bank = &mut **spare;
        if self.version().is_some_and(|old| version <= old) {
            return Err(LoadError::NotNewer);
        }
        if length > MAX_BYTES || !length.is_multiple_of(size_of::<u32>()) {
            return Err(LoadError::Table(table::Error::Damaged));
        }
        bank.length = length / size_of::<u32>();
        for (index, words) in bank.words[..bank.length].chunks_mut(STRIDE).enumerate() {
            copy(index * STRIDE * size_of::<u32>(), words.as_mut_bytes());
            pause();
        }

        let table = Table::new(&bank.words[..bank.length]).map_err(LoadError::Table)?;
        table.verify(&mut pause).map_err(LoadError::Table)?;
        bank.version = version;
        bank.served = table.served_classes();
        bank.labels = 0;
        for (slot, name) in bank.types.iter_mut().zip(labels) {
            let missing = LoadError::MissingType(Label(bank.labels as u16));
            *slot = table.find_type(&Name(*name)).ok_or(missing)?;
            bank.labels += 1;
            pause();
        }

        accepted();
        let mut active = self.active.lock();
        mem::swap(&mut *active, &mut *spare);
        self.sequence.fetch_add(1, Ordering::Release);
        Ok(())
    }
}
