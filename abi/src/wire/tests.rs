use super::crash::Crashes;
use super::*;
use crate::base::detail::Detail;
use crate::files::payload::Outcome;

const TAMPERED: Status = Status {
    finding: Some(Finding {
        source: Source::KERNEL_DATA,
        address: 0x4123_4568,
    }),
    detail: Detail::NONE,
    reference: true,
    check_age_ms: Some(0x1F4),
    generation: 3,
    payload_version: 9,
};

#[test]
fn a_status_keeps_its_published_layout() {
    let mut out = [0; _];
    assert_eq!(
        Report::Alert(TAMPERED).encode(&mut out),
        b"\x02\x01\x01\x02\0\xF4\x01\0\0\x68\x45\x23\x41\0\0\0\0\x03\0\0\0\0\0\0\0\x09\0\0\0\0\0\0\0\0"
    );
}

#[test]
fn a_report_may_grow_but_not_shrink() {
    for report in [
        Report::Reply([7; 32], TAMPERED),
        Report::Reply([7; 32], Status::default()),
        Report::Alert(TAMPERED),
        Report::Rejected(TAMPERED),
        Report::Unsupported(9, TAMPERED),
        Report::Started([7; 32], TAMPERED),
        Report::End([7; 32], TAMPERED),
        Report::Payload(Outcome::ALTERED, TAMPERED),
        Report::Alert(Status {
            detail: Detail::new("why"),
            ..TAMPERED
        }),
        Report::Notice(Detail::new("news")),
        Report::Crashes(Crashes {
            count: 2,
            cause: Detail::new("a panic"),
        }),
        Report::Unknown(200),
    ] {
        let mut out = [0xAA; _];
        let length = report.encode(&mut out).len();
        for cut in 0..length + 8 {
            assert_eq!(
                Report::decode(&out[..cut]),
                (cut >= length).then_some(report)
            );
        }
    }
}

#[test]
fn a_verdict_that_this_build_cannot_name_is_still_a_finding() {
    let mut out = [0; _];
    Report::Alert(Status::default()).encode(&mut out);
    out[1] = 0x80;
    let report = Report::decode(&out);
    assert!(matches!(report, Some(Report::Alert(status)) if status.finding.is_some()));
}
