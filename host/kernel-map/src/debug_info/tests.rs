//! Files that the host's compiler and linker make of a very small kernel.

use std::fs;
use std::process::Command;

use super::*;

/// The compiler confirms each offset that the tests expect.
const HEADER: &str = "
    enum { FIRST, LAST = 2 };
    struct mm_struct { long pages; };
    typedef const volatile struct { char flags : 3; void *head; } list_t;
    struct task_struct {
        int bits : 8;
        union { long other; struct { int before; short inner; }; };
        list_t lists[3];
        int grid[3][5];
        struct mm_struct *mm;
    };
    #define AT(path, at) _Static_assert(__builtin_offsetof(struct task_struct, path) == at, #path);
    AT(inner, 12) AT(lists[LAST].head, 56) AT(grid[2][1], 108) AT(mm, 128)
";
const SOURCES: [(&str, &str); 2] = [
    (
        "one.c",
        "struct clash { int a; } clash_one; static int twice __attribute__((used));
         struct task_struct init_task; int function(void) { return LAST; }",
    ),
    (
        "two.c",
        "struct clash { long a; } clash_two; static int twice __attribute__((used));
         struct task_struct idle_task; struct mm_struct init_mm;",
    ),
];
const BUILD_ID: &str = "-Wl,--build-id=0x6275696c642d6964";

fn vmlinux(options: &[&str]) -> Vec<u8> {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("kernel.h"), HEADER).unwrap();
    let mut gcc = Command::new("gcc");
    for (name, text) in SOURCES {
        fs::write(folder.path().join(name), text).unwrap();
        gcc.arg(name);
    }
    gcc.args(["-include", "kernel.h", "-nostdlib", "-shared", BUILD_ID]);
    gcc.args(["-Wl,--defsym=_text=init_task-0x100", "-o", "vmlinux"]);
    let status = gcc.args(options).current_dir(&folder).status().unwrap();
    assert!(status.success(), "{options:?}");
    fs::read(folder.path().join("vmlinux")).unwrap()
}

fn image(body: &[u8]) -> Vec<u8> {
    let size = 0x1000_u64.to_le_bytes();
    [&[0; 16][..], &size, &[0; 32], b"ARM\x64\0\0\0\0", body].concat()
}

fn assert_layouts(info: &DebugInfo) {
    let types = info.types().unwrap();
    assert_eq!(types.field("task_struct.inner", 2), Ok(12));
    assert_eq!(types.field("task_struct.lists[LAST].head", 8), Ok(56));
    assert_eq!(types.field("task_struct.grid[2][1]", 4), Ok(108));
    assert_eq!(types.field("task_struct.mm", 8), Ok(128));
    assert_eq!(types.size("task_struct.grid"), Ok(60));
    assert_eq!(types.size("task_struct"), Ok(136));
    for absent in ["task_struct.bits", "task_struct.lists[3]", "clash.a"] {
        assert_eq!(types.size(absent), Err(Error::Field(absent)));
    }
}

#[test]
fn every_kind_of_dwarf_gives_the_compilers_layouts() {
    for options in [
        &["-gdwarf-4"][..],
        &["-gdwarf-5", "-O2"],
        &["-g", "-gz=zlib"],
        &["-g", "-Wl,--compress-debug-sections=zstd"],
        &["-g", "-flto"],
    ] {
        assert_layouts(&DebugInfo::parse(&vmlinux(options)).unwrap());
    }
}

#[test]
fn btf_is_read_alone_or_from_a_section() {
    let btf = DebugInfo::parse(&vmlinux(&["-g"])).unwrap().btf;
    assert_layouts(&DebugInfo::parse(&btf).unwrap());
    assert!(DebugInfo::parse(&btf[..btf.len() - 1]).is_err());

    let folder = tempfile::tempdir().unwrap();
    let [data, source] = ["btf", "btf.s"].map(|name| folder.path().join(name));
    fs::write(&data, btf).unwrap();
    fs::write(&source, format!(".section .BTF\n.incbin {data:?}\n")).unwrap();
    let file = vmlinux(&["-Wa,--noexecstack", source.to_str().unwrap()]);
    assert_layouts(&DebugInfo::parse(&file).unwrap());
}

#[test]
fn a_vmlinux_gives_its_variables_to_its_own_image_and_to_no_other() {
    let info = DebugInfo::parse(&vmlinux(&["-g"])).unwrap();
    let own = image(b"GNU\0build-id");
    let other = image(b"GNU\0build-ie");
    let symbols = HashMap::<_, _>::from_iter(info.symbols_of(Image::new(&own).unwrap()).unwrap());
    assert_eq!(symbols.get("init_task"), Some(&0x100));
    assert!(!symbols.contains_key("twice") && !symbols.contains_key("function"));
    let refusal = info.symbols_of(Image::new(&other).unwrap()).err();
    assert!(matches!(refusal, Some(Error::OtherKernel(_))));
}

#[test]
fn btf_alone_is_refused_for_an_image_that_has_other_btf() {
    let [first, second] = [&["-g"][..], &["-g", "-Dother=another"]]
        .map(|options| DebugInfo::parse(&vmlinux(options)).unwrap().btf);
    let info = DebugInfo::parse(&first).unwrap();
    let fits = |body: &[u8]| info.symbols_of(Image::new(&image(body)).unwrap()).is_ok();
    assert!(fits(b"") && fits(&first) && !fits(&second));
}

#[test]
fn a_file_that_cannot_describe_a_kernel_is_refused_with_the_cause() {
    for (file, cause) in [
        (vmlinux(&[]), "neither BTF nor DWARF"),
        (vmlinux(&["-g", "-femit-struct-debug-baseonly"]), "_REDUCED"),
        (vmlinux(&["-g", "-gsplit-dwarf"]), "_SPLIT"),
        (vmlinux(&["-g", "-Wl,--build-id=none"]), "no build ID"),
        (vmlinux(&["-g"])[..999].to_vec(), "damaged ELF"),
        (image(b""), "neither a vmlinux nor BTF"),
    ] {
        let message = DebugInfo::parse(&file).unwrap_err().to_string();
        assert!(message.contains(cause), "{cause}: {message}");
    }
}

#[test]
fn no_damaged_byte_gives_an_offset_that_could_overflow() {
    let sound = vmlinux(&[
        "-g",
        "-Wl,-z,noseparate-code,-z,max-page-size=16,-z,norelro",
    ]);
    for at in 0..sound.len() {
        for change in [1, 0x10, 0xFF] {
            let mut file = sound.clone();
            file[at] ^= change;
            if let Ok(info) = DebugInfo::parse(&file) {
                let offset = info.types().unwrap().field("task_struct.grid[2][1]", 4);
                assert!(offset.unwrap_or(0) <= u32::MAX.into());
            }
        }
    }
}
