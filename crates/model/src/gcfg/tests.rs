use super::*;

fn parse(text: &str) -> File {
    File::parse("cloud.conf", text.as_bytes()).unwrap()
}

#[test]
fn values_are_unquoted_as_gcfg_does() {
    for (written, meant) in [
        ("plain text  ; comment", "plain text"),
        ("a=b#c", "a=b"),
        ("\u{a0}pasted\u{a0}", "pasted"),
        (r#"" keeps ; and # " "#, " keeps ; and # "),
        (r#""a\\b\"c\n\t""#, "a\\b\"c\n\t"),
        (r#"{\"id\":"1"}"#, r#"{"id":1}"#),
        ("one \\\r\n two\r", "one  two"),
    ] {
        let file = parse(&format!("[global]\nkey = {written}\n"));
        assert_eq!(file.section("global").text("key"), Ok(Some(meant)));
    }
}

#[test]
fn reads_a_file_from_a_windows_editor() {
    let file = parse(
        "\u{feff}; intro\r\n[GLOBAL] # x\r\nZone=a\r\ntag=old\r\ntag\r\ntag=a,b\r\nwide\r\n\
         [Over \"b\"]\r\nport = 80\r\n[ over \"a\" ]\r\nport=x\r\n[global]\r\nzone=b\r\nTAG=c\r\nvpc=",
    );
    let global = file.section("Global");
    assert_eq!(global.text("ZONE"), Ok(Some("b")));
    assert_eq!(global.text("vpc"), Ok(None));
    assert_eq!(global.list("tag"), ["a,b", "c"]);
    assert_eq!(global.boolean("wide"), Ok(true));
    assert_eq!(global.boolean("absent"), Ok(false));
    assert!(global.boolean("zone").is_err() && global.text("wide").is_err());

    let overrides = file.subsections("over");
    assert_eq!((overrides[0].0, overrides[1].0), ("a", "b"));
    assert_eq!(overrides[1].1.parsed("port", "a port"), Ok(Some(80u16)));
    let error = overrides[0].1.parsed::<u16>("port", "a port").unwrap_err();
    assert_eq!(
        error.to_string(),
        "cloud.conf, line 11: port: must be a port"
    );
}

#[test]
fn utf_16_is_read_and_other_encodings_are_named() {
    let units = || "\u{feff}[global]\r\nzone = é\r\n".encode_utf16();
    for order in [u16::to_le_bytes, u16::to_be_bytes] {
        let file = File::parse("cloud.conf", &Vec::from_iter(units().flat_map(order))).unwrap();
        assert_eq!(file.section("global").text("zone"), Ok(Some("é")));
    }
    let latin = File::parse("cloud.conf", b"[global]\nkey = hunter\xe9");
    assert_eq!(
        latin.err().unwrap().to_string(),
        "cloud.conf: is not valid UTF-8 text (line 2); save it as UTF-8"
    );
}

#[test]
fn errors_give_the_line_and_no_value() {
    for (bytes, line) in [
        (&b"key = hunter2"[..], 1),
        (b"[global\nkey = hunter2", 1),
        (b"[global \"\"]", 1),
        (b"[global] key = hunter2", 1),
        (b"[global]\n\nkey = \"hunter2\nnext = 1", 3),
        (b"[global]\nkey = \"hunter2\\q\"", 2),
        (b"[global]\nkey = a\\\nhunter2\\q", 3),
        (b"[global]\nkey: hunter2", 2),
        (b"[global]\nkey = hunter2\0", 2),
    ] {
        let error = File::parse("cloud.conf", bytes).err().unwrap();
        assert_eq!(error.place, format!("cloud.conf, line {line}"));
        assert!(!error.cause.contains("hunter2"));
    }
    assert!(File::parse("cloud.conf", b"; ours\r[global]\rzone = a\r").is_err());
    assert!(File::parse("cloud.conf", &vec![b'\n'; SIZE_LIMIT + 1]).is_err());
}

#[test]
fn unknown_names_get_the_nearest_known() {
    let file = parse("[global]\nZONE=a\nzoen=b\naHVudGVyMg==\n[globl]\nx=1\n[global \"a\"]");
    let known = Known {
        section: "Global",
        has_subsections: false,
        keys: &["Zone"],
    };
    let flood = parse(&"[global]\na=1\nb=2\n[c]\n".repeat(100));
    assert_eq!(flood.warnings(&[known]).len(), 50);
    assert_eq!(
        file.warnings(&[known]),
        [
            "cloud.conf, line 3: unknown key zoen is ignored; did you mean Zone?",
            "cloud.conf, line 4: an unknown key with no value is ignored",
            "cloud.conf, line 5: unknown section [globl] is ignored; did you mean Global?",
            "cloud.conf, line 7: a subsection of [global] is ignored",
        ]
    );
}
