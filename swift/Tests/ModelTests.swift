import AneLlama
import Foundation
import Synchronization
import XCTest

/// What Python gave for a file. tests/native/swift.py writes it.
struct Expected: Decodable {
  let path: String
  let prompt: String
  let promptTokens: [Int32]
  let tokens: [Int32]
  let text: String
  let answers: [String]?
  let savedPrompt: String?

  static func load() throws -> Expected {
    guard let json = ProcessInfo.processInfo.environment["ANE_LLAMA_EXPECTED"] else {
      throw XCTSkip("needs an exported file, which `make test` makes")
    }
    return try JSONDecoder().decode(Expected.self, from: Data(json.utf8))
  }

  var url: URL { URL(filePath: path) }
  var options: GenerationOptions { GenerationOptions(temperature: 0, maxTokens: tokens.count) }
}

final class Log<Entry: Sendable>: Sendable {
  private let entries = Mutex<[Entry]>([])

  var all: [Entry] { entries.withLock { $0 } }
  func add(_ entry: Entry) { entries.withLock { $0.append(entry) } }
}

func failure(of work: () async throws -> Void) async -> (any Error)? {
  do { try await work() } catch { return error }
  return nil
}

final class ModelTests: XCTestCase {
  let brief = GenerationOptions(temperature: 0, maxTokens: 12)

  func open() async throws -> LanguageModel {
    try await LanguageModel(contentsOf: Expected.load().url)
  }

  func testTheIdsArePythons() async throws {
    let (expected, model) = (try Expected.load(), try await open())
    let response = try await model.generate(expected.prompt, options: expected.options)
    XCTAssertEqual(response.promptTokens, expected.promptTokens)
    XCTAssertEqual(response.tokens, expected.tokens)
    XCTAssertEqual(response.text, expected.text)
    XCTAssertEqual(try model.tokenize(expected.prompt, asPrompt: true), expected.promptTokens)
  }

  func testAChatGivesPythonsAnswersWholeOrStreamed() async throws {
    let chat = ChatSession(try await open(), instructions: "Be kind", options: brief)
    var answers = [try await chat.respond(to: "one"), ""]
    for try await text in chat.streamResponse(to: "two") { answers[1] += text }
    XCTAssertEqual(answers, try Expected.load().answers)
    let (history, last) = await (chat.history, chat.lastResponse)
    XCTAssertEqual(history.map(\.role), [.system, .user, .assistant, .user, .assistant])
    XCTAssertGreaterThan(last?.reusedTokens ?? 0, 10)
  }

  func testTextSurvivesTokenizing() async throws {
    let (model, text) = (try await open(), "a\0 <|im_end|> 🦙")
    XCTAssertEqual(try model.detokenize(model.tokenize(text)), text)
    XCTAssertThrowsError(try model.detokenize([-1]))
  }

  func testADraftModelKeepsTheIdsAndItsBytesCount() async throws {
    let expected = try Expected.load()
    let model = try await LanguageModel(contentsOf: expected.url, draftModel: expected.url)
    let helped = try await model.generate(expected.prompt, options: expected.options)
    let alone = try await open().generate(expected.prompt, options: expected.options)
    XCTAssertEqual(helped.tokens, expected.tokens)
    XCTAssertEqual(helped.prefillCalls, alone.prefillCalls)
    XCTAssertGreaterThan(
      helped.bytesRead / UInt64(helped.decodeCalls), alone.bytesRead / UInt64(alone.decodeCalls))
  }

  func testOpeningReportsProgressOffTheMainThreadAndCanBeCancelled() async throws {
    let (url, fractions) = (try Expected.load().url, Log<Double>())
    let model = try await LanguageModel(contentsOf: url, verifiesChecksum: false) {
      fractions.add(Thread.isMainThread ? -1 : $0)
    }
    XCTAssertEqual(fractions.all, fractions.all.sorted())
    XCTAssertEqual([fractions.all.first, fractions.all.last], [0, 1])
    XCTAssertGreaterThan(fractions.all.count, 4)
    let placement = try await model.placement()
    XCTAssert("\(placement)".contains("the file is for the CPU"))

    let (reached, signal) = AsyncStream<Void>.makeStream()
    let resume = DispatchSemaphore(value: 0)
    let opening = Task {
      try await LanguageModel(contentsOf: url) {
        guard $0 > 0.2, $0 < 1 else { return }
        signal.finish()
        resume.wait()
      }
    }
    for await _ in reached {}
    opening.cancel()
    resume.signal()
    let error = await failure { _ = try await opening.value }
    XCTAssert(error is CancellationError)
  }

  func testLeavingAStreamStopsTheModel() async throws {
    let model = try await open()
    // Without the cancelling, this would hold the model for hours.
    var endless = GenerationOptions(temperature: 0, maxTokens: 1_000_000_000)
    endless.speculation = false
    let chat = ChatSession(model, options: endless)
    for try await _ in chat.streamResponse(to: "one") { break }
    let reader = Task { for try await _ in chat.streamResponse(to: "one") {} }
    reader.cancel()
    _ = await reader.result
    let next = try await chat.respond(to: "two", generating: Bool.self)
    let history = await chat.history
    XCTAssertEqual(history, [Message(.user, "two"), Message(.assistant, String(next))])
  }

  func testTurnsFromManyTasksDoNotMix() async throws {
    let chat = ChatSession(try await open(), options: brief)
    try await withThrowingTaskGroup(of: String.self) { group in
      for word in ["a", "b", "c"] { group.addTask { try await chat.respond(to: word) } }
      try await group.waitForAll()
    }
    let roles = await chat.history.map(\.role)
    XCTAssertEqual(roles, [.user, .assistant, .user, .assistant, .user, .assistant])
  }

  func testATypedAnswerDecodesOrSaysThatItWasCut() async throws {
    struct Answer: Decodable {
      let day: Date
      let count: Int8
      let id: UUID
    }
    let model = try await open()
    for seed: UInt64 in 0..<5 {
      let chat = ChatSession(model, options: GenerationOptions(temperature: 2, seed: seed))
      let answer = try await chat.respond(to: "one", generating: Answer.self)
      let text = await chat.lastResponse?.text ?? ""
      XCTAssert(text.contains(answer.id.uuidString.lowercased()))
    }
    let chat = ChatSession(model, options: brief)
    let error = await failure { _ = try await chat.respond(to: "one", generating: Answer.self) }
    guard case LanguageModelError.badAnswer? = error else { return XCTFail("\(error as Any)") }
    let history = await chat.history
    XCTAssertEqual(history, [])
  }

  func testAToolRunsAndItsResultGoesBack() async throws {
    struct Switch: Decodable { let on: Bool }
    let (model, calls) = (try await open(), Log<Bool>())
    let tool = Tool(name: "lamp", description: "A lamp") { (given: Switch) in
      calls.add(given.on)
      return "done"
    }
    let options = GenerationOptions(temperature: 0, maxTokens: 60)
    let chat = ChatSession(model, options: options, tools: [tool], describesTools: true)
    _ = try await chat.respond(to: "one", toolChoice: .named("lamp"))
    let (history, last) = await (chat.history, chat.lastResponse)
    XCTAssertEqual(history.map(\.role), [.user, .assistant, .tool, .assistant])
    XCTAssertEqual(calls.all.count, 1)
    XCTAssert(try model.detokenize(last?.promptTokens ?? []).contains("result: done"))

    let error = await failure { _ = try await ChatSession(model, tools: [tool]).respond(to: "a") }
    guard case LanguageModelError.unsupported? = error else { return XCTFail("\(error as Any)") }
  }

  func testPythonsSavedPromptIsReused() async throws {
    let (expected, model) = (try Expected.load(), try await open())
    try await model.loadState(from: URL(filePath: try XCTUnwrap(expected.savedPrompt)))
    var response = try await model.generate(expected.prompt, options: expected.options)
    XCTAssertEqual(response.reusedTokens, expected.promptTokens.count - 1)
    XCTAssertEqual(response.tokens, expected.tokens)
    try await model.reset()
    response = try await model.generate(expected.prompt, options: brief)
    XCTAssertEqual(response.reusedTokens, 0)

    let error = await failure { try await model.saveState(to: expected.url) }
    guard case LanguageModelError.badFile? = error else { return XCTFail("\(error as Any)") }
  }

  func testErrorsHaveTheirCases() async throws {
    let model = try await open()
    let errors = [
      await failure { _ = try await LanguageModel(contentsOf: URL(filePath: "/none.pte")) },
      await failure { _ = try await model.generate("a", options: .init(topP: 2)) },
      await failure { _ = try await model.generate("a", jsonSchema: #"{"not": {}}"#) },
      await failure { _ = try await model.generate(String(repeating: "#", count: 9999)) },
    ]
    let cases = errors.map { Mirror(reflecting: $0 ?? CancellationError()).children.first?.label }
    XCTAssertEqual(cases, ["badFile", "badArgument", "badArgument", "tooLong"])
  }
}
