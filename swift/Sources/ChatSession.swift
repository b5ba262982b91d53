/// A conversation. Its turns are served one at a time. One that fails or is cancelled leaves the
/// history as it was.
public actor ChatSession {
  /// Of calls and results, in one turn.
  static let mostToolRounds = 8

  public private(set) var history: [Message]
  /// The model's last call, with its reasoning, tokens and times.
  public private(set) var lastResponse: Response?

  private let model: LanguageModel
  private let tools: [Tool]
  private let settings: Request
  private var lastTurn: Task<Response, any Error>?

  /// - Parameters:
  ///   - instructions: The system prompt, which is never evicted.
  ///   - history: Earlier messages. `instructions` replace a system prompt among them.
  ///   - describesTools: Where the chat template has no place for tools, list them in the system
  ///     prompt and do not throw. A model that was not trained for them seldom calls one unasked.
  public init(
    _ model: LanguageModel, instructions: String? = nil, history: [Message] = [],
    options: GenerationOptions = .init(), tools: [Tool] = [], describesTools: Bool = false,
    templateVariables: [String: TemplateValue] = [:]
  ) {
    self.model = model
    self.tools = tools
    let system = instructions.map { [Message(.system, $0)] } ?? []
    self.history = system + history.drop { $0.role == .system && instructions != nil }
    settings = Request(
      options: options, describesTools: describesTools,
      templateVariables: jsonObject(templateVariables.map { ($0, $1.json) }))
  }

  /// The answer, after any tools that the model calls have run.
  public func respond(to prompt: String, toolChoice: ToolChoice = .auto) async throws -> String {
    try await turn(prompt, toolChoice, settings).text
  }

  /// An answer that can only be JSON for this type. The model does not see the type, so say in the
  /// prompt what it holds. `jsonSchema` replaces the type's own schema, to set bounds.
  public func respond<Answer: Decodable & Sendable>(
    to prompt: String, generating type: Answer.Type, jsonSchema schema: String? = nil,
    toolChoice: ToolChoice = .auto
  ) async throws -> Answer {
    var request = settings
    request.jsonSchema = try schema ?? jsonSchema(of: type)
    let response = try await turn(prompt, toolChoice, request) { _ = try $0.decoded(as: type) }
    return try response.decoded(as: type)
  }

  /// The answer in fragments. Cancelling the task that reads them stops the model.
  public nonisolated func streamResponse(
    to prompt: String, toolChoice: ToolChoice = .auto,
    onReasoning: (@Sendable (String) -> Void)? = nil
  ) -> AsyncThrowingStream<String, any Error> {
    fragments { show in
      var request = self.settings
      request.listener = Listener(onText: show, onReasoning: onReasoning)
      _ = try await self.turn(prompt, toolChoice, request)
    }
  }

  /// An actor lets other calls in while it waits, so each turn waits for the one before.
  private func turn(
    _ prompt: String, _ choice: ToolChoice, _ request: Request,
    checking check: @escaping @Sendable (Response) throws -> Void = { _ in }
  ) async throws -> Response {
    let task = Task { [before = lastTurn] in
      _ = await before?.result
      var messages = history + [Message(.user, prompt)]
      let response = try await answer(&messages, choice, request)
      try Task.checkCancellation()
      try check(response)
      history = messages
      return response
    }
    lastTurn = task
    return try await withTaskCancellationHandler {
      try await task.value
    } onCancel: {
      task.cancel()
    }
  }

  private func answer(
    _ messages: inout [Message], _ choice: ToolChoice, _ settings: Request
  ) async throws -> Response {
    var request = settings
    request.tools = jsonList(try tools.map { try $0.definition() })
    // A model that was not trained for tools would repeat its call for ever.
    let laterChoice: ToolChoice = model.info.hasTools ? .auto : .never
    for round in 0...Self.mostToolRounds {
      let mustCall = round == 0 && ![.auto, .never].contains(choice)
      request.toolChoice = (round == 0 ? choice : laterChoice).text
      request.messages = jsonList(messages.map(\.json))
      let response = try await model.respond(to: request)
      lastResponse = response
      let calls = try ToolCall.all(in: response.toolCalls)
      if calls.isEmpty && mustCall {
        throw LanguageModelError.badToolCall(
          "the call was cut short after \(response.tokens.count) tokens. Raise maxTokens.")
      }
      var reply = Message(.assistant, response.text)
      reply.toolCalls = calls.isEmpty ? nil : response.toolCalls
      messages.append(reply)
      if calls.isEmpty { return response }
      for call in calls where round < Self.mostToolRounds {
        try Task.checkCancellation()
        messages.append(try await result(of: call))
      }
    }
    throw LanguageModelError.badToolCall(
      "the model still called tools after \(Self.mostToolRounds) rounds. Ask for less at once.")
  }

  private func result(of call: ToolCall) async throws -> Message {
    guard let tool = tools.first(where: { $0.name == call.name }) else {
      throw LanguageModelError.badToolCall("\(call.name) is not among the tools. Ask again.")
    }
    var message = Message(.tool, try await tool.run(call.arguments))
    message.toolCallID = call.id
    return message
  }
}
