//! Which command lines are refused, in each spelling that Linux takes.

use super::*;

/// Checks that each line is refused for the word beside it, or accepted if that is empty.
fn assert_judged(rules: &Rules, cases: &[(&str, &str)]) {
    for (line, word) in cases {
        let error = conflicts(line, rules).err();
        let blamed = (error.as_ref()).and_then(|error| error.message().split('`').nth(1));
        assert_eq!(blamed.unwrap_or_default(), *word, "{line}");
    }
}

#[test]
fn rodata_is_not_turned_off_in_any_spelling_that_linux_takes() {
    assert_judged(
        &Rules::default(),
        &[
            ("rodata=off", "rodata=off"),
            ("a\trodata=0 b", "rodata=0"),
            ("rodata=N", "rodata=N"),
            ("rodata=OFten", "rodata=OFten"),
            (r#"rodata="off""#, "rodata=off"),
            (r#""rodata=no""#, "rodata=no"),
            (r#"rodata="0"#, "rodata=0"),
            ("quiet\u{a0}rodata=0", "rodata=0"),
            ("rodata=on rodata=0", "rodata=0"),
            ("rodata=0 rodata=what rodata", "rodata=0"),
            (r#"rodata="off" rodata=1"#, "rodata=off"),
            (r#"a="b -- c" rodata=0"#, "rodata=0"),
            ("--=1 rodata=0", "rodata=0"),
            ("rodata=off rodata=on", "rodata=off"),
            (r#"a="b rodata=off c""#, "rodata=off"),
            ("arm64-sw.rodataoff=1", "arm64_sw.rodataoff=1"),
            ("rodata=on rodata=full rodata=noalias rodata=1", ""),
            ("rodata=0 rodata=on", ""),
            ("arm64_sw.rodataoff=0x0", ""),
            ("-- rodata=off", ""),
            (r#""--" rodata=0"#, ""),
            (r#"a="b rodata=0 c" my.rodata=off RODATA=off"#, ""),
        ],
    );
}

#[test]
fn a_tracer_or_a_probe_is_refused_only_where_it_is_forbidden() {
    let sysctl = "sysctl/kernel.stack_tracer_enabled=1";
    let tracers = [
        ("ftrace=function", "ftrace=function"),
        ("ftrace=nop ftrace=function_graph", "ftrace=function_graph"),
        ("ftrace=wakeup_rt", "ftrace=wakeup_rt"),
        ("stacktrace", "stacktrace"),
        ("stacktrace_filter=vfs_*", "stacktrace_filter=vfs_*"),
        (sysctl, sysctl),
        ("pstore.record-ftrace", "pstore.record-ftrace"),
    ];
    let probes = [("kprobe-event=p,vfs_read", "kprobe-event=p,vfs_read")];
    let harmless = [
        "ftrace=function ftrace=nop ftrace_filter=vfs_* trace_event=sched:*",
        "ftrace=irqsoff trace_options=sym-addr,nofunction-trace",
        "sysctl.kernel.stack_tracer_enabled=0 pstore.record_ftrace=n",
        "kprobe_event=p,vfs_read kprobe_event=",
        "root=/dev/vda -- stacktrace",
    ];
    assert_judged(&Rules::default(), &harmless.map(|line| (line, "")));

    for (feature, own, others) in [
        (Feature::FunctionTracing, &tracers[..], &probes[..]),
        (Feature::Kprobes, &probes[..], &tracers[..]),
    ] {
        let mut rules = Rules::default();
        rules.permissions[feature as usize] = Permission::Report;
        assert_judged(&rules, others);
        assert_judged(&rules, &Vec::from_iter(own.iter().map(|it| (it.0, ""))));
    }
}

#[test]
fn kdump_is_refused_while_a_second_kernel_would_be_seen() {
    let mut rules = Rules::default();
    let line = "crashkernel=256M";
    assert_judged(&rules, &[(line, line), ("crashkernel=0M", "")]);
    rules.skipped.push(Check::Registers);
    assert_judged(&rules, &[(line, "")]);
}
