//! Maps: the memory that programs share with each other and with processes.
//!
//! The kernel keeps a map for as long as a program uses it.

#![allow(unsafe_code)]

use std::io;
use std::marker::PhantomData;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use nix::errno::Errno;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::syscall::{address, bpf, create};

const BPF_MAP_CREATE: u32 = 0;
const BPF_MAP_LOOKUP_ELEM: u32 = 1;
const BPF_MAP_UPDATE_ELEM: u32 = 2;
const BPF_MAP_DELETE_ELEM: u32 = 3;
const BPF_BTF_LOAD: u32 = 18;
const BPF_MAP_TYPE_HASH: u32 = 1;
const BPF_MAP_TYPE_ARRAY: u32 = 2;
const BPF_MAP_TYPE_INODE_STORAGE: u32 = 28;
const BPF_F_NO_PREALLOC: u32 = 1;
const BPF_F_MMAPABLE: u32 = 1 << 10;

#[repr(C)]
#[derive(Default)]
struct CreateMap {
    map_type: u32,
    key_size: u32,
    value_size: u32,
    max_entries: u32,
    map_flags: u32,
    /// An inner map, a NUMA node, a name and an interface.
    unused: [u32; 7],
    btf_fd: u32,
    btf_key_type_id: u32,
    btf_value_type_id: u32,
}

impl CreateMap {
    fn create(mut self) -> io::Result<OwnedFd> {
        // SAFETY: the attributes hold no address, and the command makes a descriptor.
        Ok(unsafe { create(BPF_MAP_CREATE, &mut self) }?)
    }
}

#[repr(C)]
struct Element {
    map_fd: u32,
    padding: u32,
    key: u64,
    value: u64,
}

#[repr(C)]
struct LoadTypes {
    btf: u64,
    btf_log_buf: u64,
    btf_size: u32,
    btf_log_size: u32,
}

/// A hash map that a process shares with its programs.
pub struct Map<K, V>(OwnedFd, PhantomData<(K, V)>);

impl<K: IntoBytes + Immutable, V: FromBytes + IntoBytes + Immutable> Map<K, V> {
    /// An empty map, which takes memory for an entry only when it gets one.
    pub fn new(max_entries: usize) -> io::Result<Self> {
        let attributes = CreateMap {
            map_type: BPF_MAP_TYPE_HASH,
            key_size: size_of::<K>() as u32,
            value_size: size_of::<V>() as u32,
            max_entries: max_entries as u32,
            map_flags: BPF_F_NO_PREALLOC,
            ..CreateMap::default()
        };
        Ok(Self(attributes.create()?, PhantomData))
    }

    /// The number by which a program names it.
    pub fn fd(&self) -> i32 {
        self.0.as_raw_fd()
    }

    fn element(&self, key: &K, value: u64) -> Element {
        Element {
            map_fd: self.fd().cast_unsigned(),
            padding: 0,
            key: address(key),
            value,
        }
    }

    /// A copy of an entry.
    pub fn get(&self, key: &K) -> io::Result<Option<V>> {
        let mut value = V::new_zeroed();
        let mut attributes = self.element(key, address(&raw mut value));
        // SAFETY: the map was made with the sizes of these two, and any bytes make a `V`.
        match unsafe { bpf(BPF_MAP_LOOKUP_ELEM, &mut attributes) } {
            Ok(_) => Ok(Some(value)),
            Err(Errno::ENOENT) => Ok(None),
            Err(error) => Err(error.into()),
        }
    }

    /// Adds an entry, or replaces it.
    pub fn insert(&self, key: &K, value: &V) -> io::Result<()> {
        // SAFETY: the map was made with the sizes of these two, which the kernel only reads.
        unsafe { bpf(BPF_MAP_UPDATE_ELEM, &mut self.element(key, address(value))) }?;
        Ok(())
    }

    /// Removes an entry, if it is there.
    pub fn remove(&self, key: &K) -> io::Result<()> {
        // SAFETY: the map was made with the size of the key, which the kernel only reads.
        match unsafe { bpf(BPF_MAP_DELETE_ELEM, &mut self.element(key, 0)) } {
            Ok(_) | Err(Errno::ENOENT) => Ok(()),
            Err(error) => Err(error.into()),
        }
    }
}

/// Bytes that programs address directly: an array with one value, in pages of its own.
pub struct Block {
    fd: OwnedFd,
    length: usize,
}

impl Block {
    /// One that starts with these `contents`.
    pub fn new(contents: &[u8]) -> io::Result<Self> {
        let attributes = CreateMap {
            map_type: BPF_MAP_TYPE_ARRAY,
            key_size: size_of::<u32>() as u32,
            value_size: contents.len() as u32,
            max_entries: 1,
            map_flags: BPF_F_MMAPABLE,
            ..CreateMap::default()
        };
        let block = Self {
            fd: attributes.create()?,
            length: contents.len(),
        };
        // SAFETY: the map was made with the length of the contents, which the kernel only reads.
        unsafe { bpf(BPF_MAP_UPDATE_ELEM, &mut block.element(address(contents))) }?;
        Ok(block)
    }

    /// The number by which a program names it.
    pub fn fd(&self) -> i32 {
        self.fd.as_raw_fd()
    }

    fn element(&self, value: u64) -> Element {
        static FIRST: u32 = 0;
        Element {
            map_fd: self.fd().cast_unsigned(),
            padding: 0,
            key: address(&FIRST),
            value,
        }
    }

    /// A copy of its contents.
    pub fn read(&self) -> io::Result<Vec<u8>> {
        let mut contents = vec![0; self.length];
        let mut attributes = self.element(address(contents.as_mut_ptr()));
        // SAFETY: the map was made with the length of this buffer.
        unsafe { bpf(BPF_MAP_LOOKUP_ELEM, &mut attributes) }?;
        Ok(contents)
    }
}

impl AsFd for Block {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

/// A value for each inode, which the kernel frees with that inode.
pub struct InodeStorage(OwnedFd);

impl InodeStorage {
    /// With values of `size` bytes.
    pub fn new(size: u32) -> io::Result<Self> {
        // The kernel wants BTF for this kind of map: an integer, and a structure with no members.
        let types: [u32; 7] = [1, 1 << 24, 4, 32, 0, 4 << 24, size];
        let strings = b"\0int\0";
        let length = size_of_val(&types) as u32;
        let header: [u32; 6] = [0x1_EB9F, 24, 0, length, length, strings.len() as u32];
        let btf = [header.as_bytes(), types.as_bytes(), strings].concat();
        let mut attributes = LoadTypes {
            btf: address(btf.as_ptr()),
            btf_log_buf: 0,
            btf_size: btf.len() as u32,
            btf_log_size: 0,
        };
        // SAFETY: the BTF has the length given, there is no log, and the command makes a descriptor.
        let btf = unsafe { create(BPF_BTF_LOAD, &mut attributes) }?;
        let attributes = CreateMap {
            map_type: BPF_MAP_TYPE_INODE_STORAGE,
            key_size: size_of::<u32>() as u32,
            value_size: size,
            map_flags: BPF_F_NO_PREALLOC,
            btf_fd: btf.as_raw_fd().cast_unsigned(),
            btf_key_type_id: 1,
            btf_value_type_id: 2,
            ..CreateMap::default()
        };
        attributes.create().map(Self)
    }

    /// The number by which a program names it.
    pub fn fd(&self) -> i32 {
        self.0.as_raw_fd()
    }
}
