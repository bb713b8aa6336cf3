<?xml version="1.0" encoding="UTF-8"?>
<!-- Everything goes to the launcher, which decides what to show. Nothing is written to disk. -->
<Configuration>
  <Appenders>
    <Console name="launcher" target="SYSTEM_OUT">
      <PatternLayout charset="UTF-8" pattern="%p %c{1} %m%n"/>
      <!-- TorchServe writes these for every request. -->
      <RegexFilter regex="(Flushing req\.cmd PREDICT|Looping backend response|Backend response time|Sending response for jobId|Backend received inference|result=\[METRICS\]).*" onMatch="DENY" onMismatch="NEUTRAL"/>
    </Console>
  </Appenders>
  <Loggers>
    <Logger name="io.netty" level="error"/>
    <Logger name="org.apache" level="off"/>
    <!-- The gateway logs each request. These would repeat it, with the query and parts of the body. -->
    <Logger name="ACCESS_LOG" level="off"/>
    <Logger name="org.pytorch.serve.http.HttpRequestHandler" level="off"/>
    <Logger name="MODEL_METRICS" level="off"/>
    <Logger name="TS_METRICS" level="off"/>
    <Root level="info">
      <AppenderRef ref="launcher"/>
    </Root>
  </Loggers>
</Configuration>
