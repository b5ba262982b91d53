import CAneLlama

struct Listener: Sendable {
  var onText: (@Sendable (String) -> Void)?
  var onReasoning: (@Sendable (String) -> Void)?
}

/// The C header's request. Its texts are JSON where the header's are.
struct Request: Sendable {
  var prompt: String?
  var messages: String?
  var options: GenerationOptions
  var jsonSchema: String?
  var tools: String?
  var toolChoice: String?
  var describesTools = false
  var templateVariables: String?
  var listener = Listener()

  /// It blocks.
  func run(on model: OpaquePointer, until cancellation: Cancellation) throws -> Response {
    let strings = CStrings()
    let context = Context(listener, cancellation)
    defer { withExtendedLifetime((strings, context)) {} }

    var request = ane_llama_request()
    request.size = MemoryLayout.stride(ofValue: request)
    request.prompt = try strings.copy(prompt)
    request.messages = try strings.copy(messages)
    request.json_schema = try strings.copy(jsonSchema)
    request.tools = try strings.copy(tools)
    request.tool_choice = try strings.copy(toolChoice)
    request.template_variables = try strings.copy(templateVariables)
    request.describe_tools = describesTools
    request.context = context.pointer
    request.on_text = { text, length, context in
      Context<Listener>.notify(context) {
        if length > 0 { $0.onText?(String(bytes: text, count: length)) }
      }
    }
    request.on_reasoning = { text, length, context in
      Context<Listener>.notify(context) { $0.onReasoning?(String(bytes: text, count: length)) }
    }

    var params = try options.params()
    try options.stop.map(strings.copy).withUnsafeBufferPointer { stops in
      params.stop = stops.baseAddress
      params.stop_count = stops.count
      try withUnsafePointer(to: params) {
        request.params = $0
        try check(ane_llama_respond(model, &request))
      }
    }
    return try Response(of: model)
  }
}
