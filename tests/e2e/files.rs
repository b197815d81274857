//! Files in messages: what models are sent, who can get them back, and when they go.

use crate::support::{formats::Block, *};

scenarios![
    a_file_is_stored_once_and_goes_with_its_last_run,
    an_upload_is_its_owners_alone,
    a_reviewer_gets_the_turns_files_as_masked_and_after_a_retry_too,
    a_file_that_cannot_be_right_is_refused_and_changes_nothing,
    the_largest_file_does_not_multiply_in_a_long_session,
];

fn echo(s: &mut Scenario) {
    s.agent("lead", json!({}), |_| say("seen"));
}

async fn upload(s: &mut Scenario, name: &str, data: Vec<u8>) -> Value {
    let request = s
        .request(reqwest::Method::PUT, &format!("/files/{name}"))
        .await;
    let reply = Reply::read(request.body(data).send().await.unwrap()).await;
    assert_eq!(reply.status, 200, "{}", reply.body);
    reply.json["file"].clone()
}

async fn a_file_is_stored_once_and_goes_with_its_last_run(mut s: Scenario) {
    echo(&mut s);
    let data = pdf("the minutes");
    let uploaded = upload(&mut s, "minutes.pdf", data.clone()).await;
    let by_id = json!({ "sessionId": "a", "requestId": "r", "files": [{ "id": uploaded["id"] }] });
    let first = s.run("read", by_id.clone()).await;
    assert_eq!(s.run("read", by_id).await["id"], first["id"]);
    assert_eq!(s.files_of(&first).await, std::slice::from_ref(&uploaded));
    s.run(
        "",
        json!({ "sessionId": "b", "files": [inline("copy.pdf", &data)] }),
    )
    .await;
    assert_contains(&s.last("lead").hit.body, &base64(&data));
    assert!(
        !json!(s.events(text(&first["id"])).await)
            .to_string()
            .contains(&base64(&data))
    );

    let route = format!("/files/{}", text(&uploaded["id"]));
    s.rpc("SessionService/DeleteSession", json!({ "sessionId": "b" }))
        .await;
    s.crash();
    assert_eq!(s.read_row("SELECT data FROM files").await, data);
    assert_eq!(s.download(&route).await, (200, data));
    s.rpc("SessionService/DeleteSession", json!({ "sessionId": "a" }))
        .await;
    assert_eq!(s.download(&route).await.0, 404);
}

async fn a_reviewer_gets_the_turns_files_as_masked_and_after_a_retry_too(mut s: Scenario) {
    s.tool("pay", json!({ "needs_approval": "always" }));
    let mask = json!({ "on": "input", "regex": "4111", "replace": "####" });
    let options = json!({ "tools": ["pay"], "guardrails": [mask] });
    s.agent("lead", options, |_| calls([call("pay", json!({}))]));
    s.key("shop", json!({}));
    s.key("reviewer", json!({ "scopes": ["approve"] }));
    let passport = inline("passport.txt", "private 4111");
    let start = json!({
        "history": [{ "role": "ROLE_USER", "content": "old", "files": [passport] }],
        "files": [inline("bill.txt", "card 4111")],
    });
    let mut run = s.call_as("shop").run("go", start).await;
    assert_eq!(s.files_of(&run).await.len(), 4);
    for _ in 0..2 {
        let files = s.call_as("reviewer").files_of(&run).await;
        assert_eq!(pluck(&files, "name"), json!(["bill.txt"]));
        let route = |id: &str| format!("/runs/{}/files/{id}", text(&run["id"]));
        assert_eq!(
            s.download(&route(text(&files[0]["id"]))).await,
            (200, b"card ####".into())
        );
        for hidden in ["card 4111", "private 4111", "private ####"] {
            let id = format!("file_{}", retinue_mesh::sha256_hex(hidden.as_bytes()));
            assert_eq!(s.download(&route(&id)).await.0, 404);
        }
        let target = json!({ "runId": run["id"] });
        s.call_as("shop")
            .rpc("RunService/CancelRun", target.clone())
            .await;
        run = s.rpc("RunService/RetryRun", target).await["run"].take();
        s.next_approval().await;
    }
}

#[tokio::test]
async fn long_text_files_share_half_the_window_and_cost_no_summary() {
    let mut s = Scenario::embedded().await;
    s.agent("lead", json!({ "context_window": 32_000 }), |_| say("seen"));
    for input in ["one", "two"] {
        s.run(input, json!({ "sessionId": "s" })).await;
    }
    let files = [
        inline("a.txt", "汉".repeat(100_000)),
        inline("b.txt", "b".repeat(300_000)),
        inline("c.txt", "short"),
    ];
    s.run("read", json!({ "sessionId": "s", "files": files }))
        .await;
    assert_eq!(s.asked("lead").len(), 3);
    let asked = s.last("lead");
    assert_eq!(asked.users[..2], ["one", "two"]);
    assert_contains(&asked.users[2], "\nshort\n");
    assert!(
        (60_000..65_000).contains(&asked.users[2].len()),
        "{}",
        asked.users[2].len()
    );
}

async fn an_upload_is_its_owners_alone(mut s: Scenario) {
    s.tool("pay", json!({ "needs_approval": "always" }));
    s.agent(
        "lead",
        json!({ "tools": ["pay"], "workspace": true }),
        |asked| match asked.input() {
            input if input.starts_with("pay") => calls([call("pay", json!({}))]),
            _ => say("seen"),
        },
    );
    s.key("shop", json!({}));
    s.key("rival", json!({}));
    s.key("reviewer", json!({ "scopes": ["approve"] }));
    s.key("auditor", json!({ "scopes": ["inspect"] }));
    let earlier = upload(s.call_as("shop"), "earlier.txt", b"private".into()).await;
    let id = text(&earlier["id"]);
    assert_eq!(
        s.call_as("rival").download(&format!("/files/{id}")).await.0,
        404
    );
    let start = json!({ "agent": "lead", "input": "go", "files": [earlier] });
    s.try_rpc("RunService/Run", start)
        .await
        .assert_refused(404, "FILE_NOT_FOUND");

    s.call_as("shop")
        .run("keep", json!({ "sessionId": "s", "files": [earlier] }))
        .await;
    let paused = s
        .run(
            "pay",
            json!({ "sessionId": "s", "files": [inline("bill.txt", "due")] }),
        )
        .await;
    let run = format!("/runs/{}", text(&paused["id"]));
    let kept = format!("{run}/workspace/attachments/{}/earlier.txt", &id[5..13]);
    for (key, status) in [("auditor", 200), ("reviewer", 404), ("rival", 404)] {
        assert_eq!(
            s.call_as(key)
                .download(&format!("{run}/files/{id}"))
                .await
                .0,
            status
        );
        assert_eq!(s.download(&kept).await.0, status, "{key}");
    }
    assert_eq!(
        pluck(&s.call_as("reviewer").files_of(&paused).await, "name"),
        json!(["bill.txt"])
    );

    s.call_as("shop");
    for (user, method) in [
        ("ann", "UserService/DeleteUser"),
        ("", "FileService/DeleteUpload"),
    ] {
        let given = json!({ "file": inline("unused.txt", "unused"), "user": user });
        let id = s.rpc("FileService/UploadFile", given).await["file"]["id"].take();
        let route = format!("/files/{}", text(&id));
        assert_eq!(s.download(&route).await.0, 200);
        s.rpc(
            method,
            if user.is_empty() {
                json!({ "id": id })
            } else {
                json!({ "user": user })
            },
        )
        .await;
        assert_eq!(s.download(&route).await.0, 404);
    }
}

async fn a_file_that_cannot_be_right_is_refused_and_changes_nothing(mut s: Scenario) {
    echo(&mut s);
    let typed = |media_type: &str, data: &[u8]| {
        let data = base64(data);
        json!({ "name": "a", "mediaType": media_type, "data": data })
    };
    let good = inline("good.txt", "unwanted");
    for (file, cause) in [
        (
            typed("application/pdf", b"plain"),
            "its bytes are text/plain",
        ),
        (
            typed("image/png", &pdf("")),
            "its bytes are application/pdf",
        ),
        (typed("text/html\r\nx: y", b"plain"), "correct it"),
        (
            typed("application/zip", b"PK\x03\x04\0"),
            "no kind that a message can have",
        ),
        (typed("text/csv", b"caf\xe9"), "UTF-8"),
        (inline("", "plain"), "needs a `name`"),
        (inline("a\nb", "plain"), "no control characters"),
        (inline("a", ""), "is empty"),
    ] {
        let start = json!({ "agent": "lead", "input": "go", "files": [good, file] });
        let reply = s.try_rpc("RunService/Run", start).await;
        assert_contains(&reply.assert_refused(400, "INVALID_ARGUMENT").body, cause);
    }
    let to_nobody = json!({ "agent": "nobody", "input": "go", "files": [good] });
    s.try_rpc("RunService/Run", to_nobody)
        .await
        .assert_refused(404, "AGENT_NOT_FOUND");
    let crowd = json!({ "agent": "lead", "input": "go", "history": vec![json!({}); 150_000] });
    s.try_rpc("RunService/Run", crowd)
        .await
        .assert_refused(413, "REQUEST_TOO_LARGE");
    let request = s.request(reqwest::Method::PUT, "/files/big").await;
    let too_large = request
        .body(vec![b'a'; (32 << 20) + 1])
        .send()
        .await
        .unwrap();
    Reply::read(too_large)
        .await
        .assert_refused(413, "REQUEST_TOO_LARGE");

    assert_eq!(s.rpc("RunService/ListRuns", json!({})).await, json!({}));
    let hash = retinue_mesh::sha256_hex(b"unwanted");
    assert_eq!(s.download(&format!("/files/file_{hash}")).await.0, 404);
}

async fn the_largest_file_does_not_multiply_in_a_long_session(mut s: Scenario) {
    // The model takes no PDFs here: a debug build needs minutes to encode this one fifty times.
    s.agent("lead", json!({}), |_| say("seen"));
    s.config["providers"]["lead"]["accepts"] = json!(["text"]);
    let mut data = pdf("");
    data.extend((0..=250).cycle().take((32 << 20) - data.len()));
    let file = upload(&mut s, "atlas.pdf", data.clone()).await;
    assert!(s.download(&format!("/files/{}", text(&file["id"]))).await.1 == data);
    s.run("go", json!({ "sessionId": "s", "files": [file] }))
        .await;
    let peak = |s: &Scenario| s.servers.iter().map(Server::peak_mib).sum::<u64>();
    let before = peak(&s);
    for _ in 0..50 {
        s.run("again", json!({ "sessionId": "s", "files": [file] }))
            .await;
    }
    s.rpc("SessionService/ForkSession", json!({ "sessionId": "s" }))
        .await;
    assert!(peak(&s) < before + 64, "{before} {}", peak(&s));
    s.crash();
    let sizes = "SELECT (SELECT sum(length(data)) FROM files) + sum(length(data)) FROM log";
    assert!(s.read_number(sizes).await < 33 << 20);
}

#[tokio::test]
async fn a_download_is_an_attachment_and_never_a_page() {
    let mut s = Scenario::embedded().await;
    echo(&mut s);
    let mut page = inline("a\"; é.html", "<script>alert(1)</script>");
    page["mediaType"] = "text/html; charset=utf-8".into();
    let run = s.run("go", json!({ "files": [page] })).await;
    let id = s.files_of(&run).await[0]["id"].take();
    let route = format!("/runs/{}/files/{}", text(&run["id"]), text(&id));
    let response = s
        .request(reqwest::Method::GET, &route)
        .await
        .send()
        .await
        .unwrap();
    let name = "a%22%3B%20%C3%A9.html";
    for (header, value) in [
        ("content-type", "text/plain; charset=utf-8"),
        (
            "content-disposition",
            &format!("attachment; filename=\"{name}\"; filename*=UTF-8''{name}"),
        ),
        ("x-content-type-options", "nosniff"),
        ("content-security-policy", "default-src 'none'; sandbox"),
    ] {
        assert_eq!(response.headers()[header], value);
    }
}

/// A lead whose tool gives a picture, and the last request that its model gets.
async fn request_on(api: &'static str) -> Value {
    let mut s = Scenario::embedded().await;
    s.config["tools"]["draw"] = json!({ "command": ["printf", "\\211PNG drawn"] });
    let replies = vec![
        vec![Block::Call("draw", json!({}))],
        vec![Block::Text("seen")],
    ];
    let options = json!({ "tools": ["draw"] });
    if api == "openai-chat" {
        let draw = || call("draw", json!({}));
        s.agent(
            "lead",
            options,
            in_turn([calls([draw(), draw()]), say("seen")]),
        );
    } else {
        crate::formats::agent_on(&mut s, api, "lead", options, replies);
    }
    let files = [
        inline("a.pdf", pdf("")),
        inline("b.csv", b"\xff\xfex\0,\0y\0"),
    ];
    assert_eq!(s.run("go", json!({ "files": files })).await["text"], "seen");
    let mut hits = [s.hits("lead"), s.hits("model-lead")].concat();
    hits.pop().unwrap().body
}

#[tokio::test]
async fn each_format_gets_files_in_its_own_way() {
    let document = base64(pdf(""));
    let document_url = format!("data:application/pdf;base64,{document}");
    let drawn = base64(b"\x89PNG drawn");
    let drawn_url = format!("data:image/png;base64,{drawn}");
    let table = "[File: b.csv (text/plain, 8 bytes).]\nx,y\n[End of b.csv]";

    let chat = request_on("openai-chat").await;
    let messages = items(&chat["messages"]);
    let roles = json!([
        "system",
        "user",
        "assistant",
        "tool",
        "tool",
        "assistant",
        "user"
    ]);
    assert_eq!(pluck(messages, "role"), roles);
    let file = json!({ "filename": "a.pdf", "file_data": document_url });
    assert_eq!(
        messages[1]["content"][2],
        json!({ "type": "file", "file": file })
    );
    assert_eq!(messages[1]["content"][3]["text"], table);
    assert_eq!(messages[6]["content"][2]["image_url"]["url"], drawn_url);

    let input = &request_on("openai-responses").await["input"];
    let file = json!({ "type": "input_file", "filename": "a.pdf", "file_data": document_url });
    assert_eq!(input[1]["content"][2], file);
    assert_eq!(input[1]["content"][3]["text"], table);
    assert_eq!(input[3]["output"][1]["image_url"], drawn_url);

    let messages = &request_on("anthropic").await["messages"];
    let source = json!({ "type": "base64", "media_type": "application/pdf", "data": document });
    assert_eq!(
        messages[0]["content"][1],
        json!({ "type": "document", "source": source })
    );
    assert_eq!(messages[0]["content"][2]["text"], table);
    assert_eq!(
        messages[2]["content"][0]["content"][1]["source"]["data"],
        drawn
    );
}

#[tokio::test]
async fn a_model_that_cannot_take_a_file_is_told_so_and_can_pass_it_on() {
    let mut s = Scenario::embedded().await;
    s.agent("reader", json!({}), |_| say("It is a lease."));
    s.agent("lead", json!({ "subagents": ["reader"] }), |asked| {
        if asked.hit.body.to_string().contains("file_data") {
            return Answer::refusal(400, "unknown part type");
        }
        steps([calls([task("reader", "What is lease.pdf?")]), say("done")])(asked)
    });
    let files = [
        inline("lease.pdf", pdf("lease")),
        inline("door.png", picture("door")),
    ];
    let run = s
        .run("go", json!({ "sessionId": "s", "files": files }))
        .await;
    assert_eq!(run["text"], "done");
    let to_lead = s.last("lead").hit.body.to_string();
    assert_contains(&to_lead, "You cannot see its contents");
    assert_contains(&to_lead, &base64(picture("door")));
    let to_reader = s.last("reader").hit.body.to_string();
    assert!(to_reader.contains(&base64(pdf("lease"))) && !to_reader.contains("door.png"));

    let asked = s.asked("lead").len();
    s.run("more", json!({ "sessionId": "s" })).await;
    assert_eq!(s.asked("lead").len(), asked + 2);
}

#[tokio::test]
async fn a_provider_is_sent_only_the_kinds_that_it_accepts() {
    let mut s = Scenario::embedded().await;
    echo(&mut s);
    s.config["providers"]["lead"]["accepts"] = json!(["text"]);
    s.run(
        "go",
        json!({ "files": [inline("a.png", picture("")), inline("b", "words")] }),
    )
    .await;
    let asked = s.last("lead");
    assert_contains(asked.input(), "this model cannot take files of its kind");
    assert_contains(asked.input(), "\nwords\n");
}

#[tokio::test]
async fn old_files_leave_the_view_before_they_fill_a_request() {
    let mut s = Scenario::embedded().await;
    s.agent("lead", json!({ "context_window": 10_000_000 }), |_| {
        say("seen")
    });
    for turn in 0..5 {
        let file = |number| {
            inline(
                &format!("{turn}-{number}.png"),
                picture(&format!("{turn} {number}")),
            )
        };
        let files: Vec<_> = (0..20).map(file).collect();
        s.run("go", json!({ "sessionId": "s", "files": files }))
            .await;
    }
    let last = s.last("lead").hit.body.to_string();
    assert_eq!(last.matches("data:image/png").count(), 40);
    assert!(last.contains("0-0.png") && last.contains(&base64(picture("4 19"))));
}

#[tokio::test]
async fn the_command_line_sends_and_saves_files() {
    let mut s = Scenario::embedded().await;
    echo(&mut s);
    std::fs::write(s.folder.path().join("a.txt"), "words").unwrap();
    let ran = s
        .cli(&["run", "lead", "go", "--file", "a.txt", "--json"], "")
        .await;
    let run: Value = serde_json::from_str(ran.stdout.lines().last().unwrap()).unwrap();
    let listed = s
        .cli(&["files", "list", text(&run["id"]), "--json"], "")
        .await;
    let file: Value = serde_json::from_str(&listed.stdout).unwrap();
    let get = ["files", "get", text(&run["id"]), text(&file["id"])];
    assert_eq!(s.cli(&get, "").await.stdout, "words");
    s.cli(&[&get[..], &["-o", "a.txt"]].concat(), "")
        .await
        .assert_one_line_error("exists");
}
