openapi: 3.1.0
info: {title: jev-dataset, version: "1"}
paths:
  /v1/systemone:
    post:
      summary: Answer questions about a state
      description: The body may be compressed with gzip or zstd, and holds at most 4 MiB, before and after that.
      security: [{key: []}, {}]
      requestBody:
        required: true
        content:
          application/json:
            schema: {$ref: "#/components/schemas/Request"}
            example:
              state: My parcel is late.
              questions: {late: {type: noul, instructions: "Is the parcel late?"}}
      responses:
        "200":
          description: The answers
          content: {application/json: {schema: {$ref: "#/components/schemas/Response"}}}
        "400": {description: The body cannot be read. Every refusal gives its cause as `detail`.}
        "401": {description: The key is missing or wrong.}
        "413": {description: The body is too large.}
        "422": {description: The request cannot be answered.}
        "429": {description: The queue is full.}
  /v1/models:
    get: {summary: Name the model, security: [{key: []}, {}], responses: {"200": {description: One model}}}
  /health:
    get: {summary: Say that the model is warm, responses: {"200": {description: It is}}}
  /metrics:
    get: {summary: Give the Prometheus metrics, responses: {"200": {description: The metrics, as text}}}
components:
  securitySchemes:
    key: {type: http, scheme: bearer, description: Needed if the server was started with JEV_API_KEY.}
  schemas:
    Request:
      type: object
      required: [state]
      properties:
        state: {type: [string, object, array]}
        questions:
          description: By default they are the model's own.
          type: object
          additionalProperties:
            type: object
            required: [type]
            properties:
              type: {enum: [choice, score, noul]}
              instructions: {type: [string, object, array]}
              criteria: {type: [object, array], description: "A choice's options, or a score's levels."}
        explain: {type: boolean, description: Give each answer its evidence.}
        model: {type: string, description: "It is not read, since a server has one model."}
    Response:
      type: object
      required: [model, answers, usage]
      properties:
        model: {type: string}
        answers: {type: object, additionalProperties: {$ref: "#/components/schemas/Answer"}}
        usage: {type: object, additionalProperties: {type: integer}}
        id: {description: "The request's own, if it has one."}
        cut: {type: boolean}
        familiarity: {type: number, minimum: 0, maximum: 1}
    Answer:
      type: object
      required: [type]
      properties:
        type: {enum: [choice, score, noul]}
        choice: {type: string}
        score: {type: number}
        noul: {type: number}
        confidence: {type: number}
        legend: {type: object}
        probabilities: {type: object, additionalProperties: {type: number}}
        needs_review: {type: boolean}
        review_reason: {enum: [empty, cut, uncalibrated, unfamiliar, unsure, null]}
        evidence:
          type: array
          items:
            type: object
            properties:
              text: {type: string}
              start: {type: integer}
              end: {type: integer}
              weight: {type: number}
              field: {type: string}
