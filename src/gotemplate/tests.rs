//! The files in `recorded/` have Go's result for each case. `docs/contributing/recorded-results.md` gives the
//! versions that were used.

use std::collections::HashSet;

use serde::Deserialize;
use serde_json::{Value, json};

use super::bounds::{MAX_BYTES, MAX_NESTING};
use super::{Dialect, Template, functions};

const TEMPLATES: &str = include_str!("recorded/templates.jsonl");
const SECRET: &str = "hunter2";

fn render(text: &str, data: &Value) -> Result<String, String> {
    Template::parse(text, Dialect::Patch)?.render(data)
}

fn read_yaml(text: &str) -> Result<Value, String> {
    Template::parse("{{ .text }}", Dialect::Patch)?.value(&json!({"text": text}))
}

#[track_caller]
fn assert_refused(text: &str, cause: &str) {
    let error = render(text, &json!({})).map(|output| output.len()).expect_err(text);
    assert!(error.contains(cause), "{text:.200}: {error}");
}

#[test]
fn renders_and_fails_as_go_does() {
    #[derive(Deserialize)]
    struct Case {
        template: String,
        dialect: Option<String>,
        output: Option<String>,
        fails: Option<String>,
    }
    let data: Value = serde_json::from_str(include_str!("recorded/data.json")).unwrap();
    for line in TEMPLATES.lines() {
        let case: Case = serde_json::from_str(line).unwrap();
        let dialect = match case.dialect.as_deref() {
            Some("name") => Dialect::Name,
            Some("file") => Dialect::File,
            _ => Dialect::Patch,
        };
        let parsed = Template::parse(&case.template, dialect).map_err(|_| Some("parse"));
        let outcome = parsed.and_then(|template| template.render(&data).map_err(|_| Some("render")));
        assert_eq!(outcome, case.output.ok_or(case.fails.as_deref()), "{}", case.template);
    }
}

#[test]
fn reads_output_as_kubernetes_does() {
    #[derive(Deserialize)]
    struct Case {
        yaml: String,
        json: Option<String>,
    }
    for line in include_str!("recorded/yaml.jsonl").lines() {
        let case: Case = serde_json::from_str(line).unwrap();
        let expected: Option<Value> = case.json.map(|json| serde_json::from_str(&json).unwrap());
        assert_eq!(read_yaml(&case.yaml).ok(), expected, "{:?}", case.yaml);
    }
}

#[test]
fn every_function_has_a_recorded_case_and_is_in_the_manual() {
    let words = |text: &'static str| -> HashSet<&str> {
        text.split(|character: char| !character.is_alphanumeric() && character != '_').collect()
    };
    let manual =
        std::fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/reference/templates.md"))
            .unwrap();
    let (recorded, documented) = (words(TEMPLATES), words(manual.leak()));
    for name in functions::names() {
        assert!(recorded.contains(name), "{name} has no case");
        assert!(name.starts_with("must") || documented.contains(name), "{name} is not in the manual");
    }
}

#[test]
fn a_template_is_shared_by_threads_and_keeps_nothing_between_renderings() {
    let template = Template::parse(r#"{{ .n }}{{ $_ := set . "n" 2 }}"#, Dialect::Patch).unwrap();
    let template = std::sync::Arc::new(template);
    for _ in 0..2 {
        let template = template.clone();
        assert_eq!(
            std::thread::spawn(move || template.render(&json!({"n": 1}))).join().unwrap().unwrap(),
            "1"
        );
    }
}

#[test]
fn keys_and_values_are_in_key_order() {
    let output = render("{{ keys . }} {{ values . }}", &json!({"b": 1, "c": 2, "a": 3}));
    assert_eq!(output.unwrap(), "[a b c] [3 1 2]");
}

#[test]
fn an_unknown_function_is_named_when_parsing() {
    for (name, dialect, cause) in [
        ("toYaml", Dialect::Patch, "is not defined"),
        (
            "randInt",
            Dialect::Patch,
            "gives a new result each time, so every reconcile would replace Machines",
        ),
        ("now", Dialect::Patch, "is in sprig, but Cluster API leaves it out"),
        ("upper", Dialect::Name, "is sprig's, and only patches have sprig"),
    ] {
        let error =
            Template::parse(&format!("\n{{{{ if false }}}}{{{{ {name} }}}}{{{{ end }}}}"), dialect).err();
        assert_eq!(error.unwrap(), format!("line 2: function \"{name}\" {cause}"));
    }
}

#[test]
fn errors_give_the_line_and_the_cause() {
    for (text, error) in [
        ("a\n\n{{ \"open }}", "line 3: a quote is not closed"),
        ("{{/*\n*/ -}}\n{{ upper 1 }}", "line 3: upper: argument 1 must be string, not int"),
        ("{{ div (add\n(add 1)) 0 }}", "line 1: div: division by zero"),
        (
            "{{ template \"t\" }}\n{{ define \"t\" }}\n{{ fail \"set a zone\" }}{{ end }}",
            "line 3: fail: set a zone",
        ),
    ] {
        assert_eq!(render(text, &json!({})).unwrap_err(), error);
    }
    assert_eq!(
        read_yaml("a: 1\nb: c: d").unwrap_err(),
        "line 2 of its output: invalid YAML at column 5: mapping values are not allowed in this context"
    );
}

#[test]
fn no_function_panics_or_quotes_the_data() {
    let data = json!({"text": format!("({SECRET}"), "list": [SECRET], "dict": {SECRET: SECRET}});
    let operands = [".text", ".list", ".dict", "nil", "-9223372036854775808", "9223372036854775807"];
    let mut calls: Vec<String> =
        functions::names().filter(|name| *name != "fail").map(str::to_owned).collect();
    for _ in 0..3 {
        calls = calls.iter().flat_map(|call| operands.map(|operand| format!("{call} {operand}"))).collect();
        for call in &calls {
            let error = render(&format!("{{{{ {call} }}}}"), &data).err().unwrap_or_default();
            assert!(!error.contains(SECRET), "{call}: {error}");
        }
    }
}

#[test]
fn yaml_errors_do_not_quote_the_output() {
    for text in ["*?", "!!int ?", "[?]: 1", "a: ?: b", "<<: ?", "!?! a", "&?. a", "\"\\?\""] {
        let error = read_yaml(&text.replace('?', SECRET)).unwrap_err();
        assert!(!error.contains(SECRET), "{error}");
    }
}

#[test]
fn what_cannot_be_done_as_in_go_is_refused() {
    for (text, cause) in [
        ("{{ 1i }}", "not supported"),
        (r#"{{ printf "%p" . }}"#, "not supported"),
        (r#"{{ printf "%.2000f" 1.0 }}"#, "not supported"),
        (r#"{{ snakecase "é" }}"#, "only ASCII"),
        (r#"{{ b64dec "a" }}"#, "not in that encoding"),
        (r#"{{ fromJson "1e999" }}"#, "not supported"),
        (r#"{{ regexMatch "(?P<a>x)(?P<a>y)" "" }}"#, "not supported"),
        (r#"{{ trunc 1 "é" | upper }}"#, "not UTF-8"),
        (r#"{{ trunc 1 "é" }}"#, "not UTF-8"),
        (r#"{{ toDate "2006" "2031" | durationRound }}"#, "depends on the clock"),
        (r#"{{ (toDate "2006" "9999").AddDate 1 0 0 }}"#, "not supported"),
        (r#"{{ deepEqual (toDate "2006" "2031") (toDate "2006" "2032") }}"#, "not supported"),
    ] {
        assert_refused(text, cause);
    }
    for text in ["[a:]", "[?a]", "a\u{85}b", "|\na"] {
        assert!(read_yaml(text).is_err(), "{text:?}");
    }
}

#[test]
fn large_text_is_refused_before_it_is_built() {
    assert_refused(&"a".repeat(MAX_BYTES + 1), "1048576 bytes");
    for text in [
        r#"{{ repeat 9223372036854775807 "ab" }}"#,
        r#"{{ indent 100000 (repeat 100000 "\n") }}"#,
        r#"{{ replace "a" (repeat 100000 "b") (repeat 100000 "a") }}"#,
        r#"{{ regexReplaceAll ".+" (repeat 100000 "a") (repeat 10000 "$0") }}"#,
        r#"{{ join (repeat 100000 "b") (until 10000) }}"#,
        r#"{{ printf "%1000000d" (until 10000) }}"#,
        r#"{{ $s := "a" }}{{ range 99 }}{{ $s = print $s $s }}{{ end }}"#,
        r#"{{ range 99 }}{{ repeat 100000 "a" }}{{ end }}"#,
        r#"{{ urlJoin (dict "path" (repeat 500000 " ")) }}"#,
        r#"{{ urlParse (print "//" (repeat 400000 "!") "@a") }}"#,
    ] {
        assert_refused(text, "1048576 bytes");
    }
}

#[test]
fn endless_work_is_refused() {
    let doubled = "{{ $l := list }}{{ range 60 }}{{ $l = list $l $l }}{{ end }}";
    for text in [
        "{{ range 9223372036854775807 }}{{ end }}",
        "{{ until 9223372036854775807 }}",
        "{{ seq -9223372036854775808 1 9223372036854775806 }}",
        "{{ uniq (until 10000) }}",
        r#"{{ range 999 }}{{ $_ := repeat 1000000 "a" }}{{ end }}"#,
        r#"{{ regexFindAll ".*b|a" (repeat 100000 "a") -1 }}"#,
        r#"{{ range 999 }}{{ regexMatch (toString .) "" }}{{ end }}"#,
        r#"{{ $l := repeat 1000 "5" }}{{ range 999 }}{{ $_ := toDate $l $l }}{{ end }}"#,
        r#"{{ $d := repeat 100000 "1s" }}{{ range 99 }}{{ durationRound $d }}{{ end }}"#,
        r#"{{ range 8 }}{{ $_ := until 100000 }}{{ end }}{{ derivePassword 1 "pin" "a" "b" "c" }}"#,
        &format!("{{{{ mulf {} }}}}", "1e300 ".repeat(1000)),
        &format!("{doubled}{{{{ deepCopy $l }}}}"),
        &format!("{doubled}{{{{ set dict \"a\" $l }}}}"),
    ] {
        assert_refused(text, "1000000 steps");
    }
    assert_refused(r#"{{ toDate (repeat 2000 "5") "" }}"#, "1024 bytes");
    assert_refused(r#"{{ regexMatch (repeat 5000 "a") "" }}"#, "4096 bytes");
    assert_refused(r#"{{ regexMatch "\\pL{999}" "" }}"#, "bytes compiled");
}

#[test]
fn deep_templates_are_refused_and_long_ones_are_not() {
    let groups = |depth: usize| format!("{{{{ {}1{} }}}}", "print (".repeat(depth), ")".repeat(depth));
    let blocks = |depth: usize| format!("{}1{}", "{{ if 1 }}".repeat(depth), "{{ end }}".repeat(depth));
    let chain = format!("{{{{ if 0 }}}}{}{{{{ else }}}}1{{{{ end }}}}", "{{ else if 0 }}".repeat(10_000));
    for text in [groups(MAX_NESTING), blocks(MAX_NESTING), chain] {
        assert_eq!(render(&text, &json!({})).unwrap(), "1");
    }
    assert_refused(&groups(MAX_NESTING + 1), "100 levels");
    assert_refused(&blocks(MAX_NESTING + 1), "100 levels");
    assert_refused(&format!(r#"{}{{{{ template "tpl" }}}}"#, groups(MAX_NESTING)), "200 levels");
    assert_refused(r#"{{ range 1 }}{{ template "tpl" }}{{ end }}"#, "200 levels");
    assert_refused(&(0..1000).map(|n| format!("{{{{ $v{n} := 1 }}}}")).collect::<String>(), "1000 variables");
}

#[test]
fn deep_and_circular_values_are_refused() {
    let deep = "{{ $l := list }}{{ range 50000 }}{{ $l = list $l }}{{ end }}";
    for action in ["{{ $l }}", "{{ toJson $l }}", "{{ deepCopy $l }}", "{{ deepEqual $l (first $l) }}"] {
        assert_refused(&format!("{deep}{action}"), "100 levels");
    }
    assert_refused(r#"{{ set . "a" (list .) }}"#, "contain itself");
    assert_refused(r#"{{ merge . (dict "a" .) }}"#, "contain itself");
}

#[test]
fn deep_yaml_and_multiplying_aliases_are_refused() {
    assert!(read_yaml(&format!("{}a", "- ".repeat(150))).unwrap_err().contains("100 levels"));
    let levels = |width: usize, count: usize| -> String {
        let level = |n: usize| format!("- &a{} [{}]\n", n + 1, format!("*a{n},").repeat(width));
        format!("- &a0 a\n{}", (0..count).map(level).collect::<String>())
    };
    assert!(read_yaml(&levels(1, 150)).unwrap_err().contains("100 levels"));
    assert!(read_yaml(&levels(9, 30)).unwrap_err().contains("exceeds the limit of 4 MiB in memory"));
    assert!(super::yaml::read(&levels(9, 30)).unwrap_err().1.contains("aliases exceed"));
}

#[test]
fn what_takes_much_memory_for_its_length_is_refused() {
    let maps = Template::parse(r#"[{{ repeat 60000 "{a: 1}," }}]"#, Dialect::Patch).unwrap();
    assert!(maps.value(&json!({})).unwrap_err().contains("the limit of 4 MiB in memory"));
    assert_refused(&"{{1}}".repeat(40_000), "100000 tokens");
    assert_refused(r#"{{ range 20 }}{{ regexMatch (print `\pL{10}` .) "" }}{{ end }}"#, "1000000 steps");
    let name = Template::parse("{{ range 20000 }}{{ end }}a", Dialect::Name).unwrap();
    assert!(name.render(&json!({})).unwrap_err().contains("10000 steps"));
}
